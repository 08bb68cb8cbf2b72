// SPDX-License-Identifier: Apache-2.0
// tests/compatibility/pin wrote this from 0.1.0, commit 5669abf.
#include <tensorlease/cuda.hpp>

#include "checks.hpp"

void use_cuda_header() {
  using namespace tensorlease;
  using namespace tensorlease::cuda;
  static_assert(std::is_same_v<tensorlease::cuda::Stream, CUstream_st *>);
  {
    static_assert(sizeof(tensorlease::cuda::DeviceInfo) > 0);
    static_assert(std::is_same_v<decltype(tensorlease::cuda::DeviceInfo::name), std::string>);
    static_assert(std::is_same_v<decltype(tensorlease::cuda::DeviceInfo::uuid), std::string>);
    static_assert(std::is_same_v<decltype(tensorlease::cuda::DeviceInfo::total_bytes), std::uint64_t>);
    static_assert(std::is_same_v<decltype(tensorlease::cuda::DeviceInfo::pool_outlives_producer), bool>);
    (void)tensorlease::cuda::DeviceInfo{value<std::string>(), value<std::string>(), value<std::uint64_t>(), value<bool>()};
    (void)tensorlease::cuda::DeviceInfo{.name = value<std::string>(), .uuid = value<std::string>(), .total_bytes = value<std::uint64_t>(), .pool_outlives_producer = value<bool>()};
  }
  {
    static_assert(sizeof(tensorlease::cuda::DriverInfo) > 0);
    static_assert(std::is_same_v<decltype(tensorlease::cuda::DriverInfo::version), int>);
    static_assert(std::is_same_v<decltype(tensorlease::cuda::DriverInfo::devices), std::vector<DeviceInfo>>);
    (void)tensorlease::cuda::DriverInfo{value<int>(), value<std::vector<DeviceInfo>>()};
    (void)tensorlease::cuda::DriverInfo{.version = value<int>(), .devices = value<std::vector<DeviceInfo>>()};
  }
  CALL((tensorlease::cuda::device_count()), int);
  CALL((tensorlease::cuda::driver_info()), tensorlease::cuda::DriverInfo);
  CALL((tensorlease::cuda::device_of(value<const tensorlease::Tensor &>())), int);
  CALL((tensorlease::cuda::empty(value<const tensorlease::Domain &>(), value<tensorlease::Dims>(), value<tensorlease::DType>())), tensorlease::Tensor);
  CALL((tensorlease::cuda::empty(value<const tensorlease::Domain &>(), value<tensorlease::Dims>(), value<tensorlease::DType>(), {value<int>()})), tensorlease::Tensor);
  CALL((tensorlease::cuda::empty(value<const tensorlease::Domain &>(), value<tensorlease::Dims>(), value<tensorlease::DType>(), {value<int>()}, value<tensorlease::cuda::Stream>())), tensorlease::Tensor);
  static_assert(static_cast<int>(tensorlease::cuda::Owner::frees) == 0);
  static_assert(static_cast<int>(tensorlease::cuda::Owner::caches) == 1);
  CALL((tensorlease::cuda::share(value<const tensorlease::Domain &>(), value<void *>(), {value<std::size_t>()}, value<tensorlease::cuda::Stream>(), value<std::shared_ptr<void>>())), tensorlease::Tensor);
  CALL((tensorlease::cuda::share(value<const tensorlease::Domain &>(), value<void *>(), {value<std::size_t>()}, value<tensorlease::cuda::Stream>(), value<std::shared_ptr<void>>(), value<tensorlease::cuda::Owner>())), tensorlease::Tensor);
  CALL((tensorlease::cuda::copy(value<const tensorlease::Domain &>(), value<const tensorlease::Tensor &>())), tensorlease::Tensor);
  CALL((tensorlease::cuda::copy(value<const tensorlease::Domain &>(), value<const tensorlease::Tensor &>(), {value<int>()})), tensorlease::Tensor);
  CALL((tensorlease::cuda::copy(value<const tensorlease::Domain &>(), value<const tensorlease::Tensor &>(), {value<int>()}, value<tensorlease::cuda::Stream>())), tensorlease::Tensor);
  CALL((tensorlease::cuda::copy(value<const tensorlease::Domain &>(), value<const void *>(), {value<std::size_t>()})), tensorlease::Tensor);
  CALL((tensorlease::cuda::copy(value<const tensorlease::Domain &>(), value<const void *>(), {value<std::size_t>()}, {value<int>()})), tensorlease::Tensor);
  CALL((tensorlease::cuda::copy(value<const tensorlease::Domain &>(), value<const void *>(), {value<std::size_t>()}, {value<int>()}, value<tensorlease::cuda::Stream>())), tensorlease::Tensor);
  CALL((tensorlease::cuda::to_host(value<const tensorlease::Domain &>(), value<const tensorlease::Tensor &>())), tensorlease::Tensor);
  CALL((tensorlease::cuda::to_host(value<const tensorlease::Domain &>(), value<const tensorlease::Tensor &>(), value<tensorlease::cuda::Stream>())), tensorlease::Tensor);
  CALL((tensorlease::cuda::use_on(value<const tensorlease::Tensor &>(), value<tensorlease::cuda::Stream>())), void *);
  CALL((tensorlease::cuda::use_on(value<const tensorlease::Message &>(), value<tensorlease::cuda::Stream>())), void);
  CALL((tensorlease::cuda::hold_for_all_streams(value<const tensorlease::Tensor &>())), void);
  CALL((tensorlease::cuda::pin(value<const tensorlease::Tensor &>())), void *);
  CALL((tensorlease::cuda::pin(value<const tensorlease::Tensor &>(), {value<int>()})), void *);
  CALL((tensorlease::cuda::pin(value<const tensorlease::Tensor &>(), {value<int>()}, value<tensorlease::cuda::Stream>())), void *);
  CALL((tensorlease::cuda::record_event(value<const tensorlease::Domain &>())), tensorlease::Tensor);
  CALL((tensorlease::cuda::record_event(value<const tensorlease::Domain &>(), {value<int>()})), tensorlease::Tensor);
  CALL((tensorlease::cuda::record_event(value<const tensorlease::Domain &>(), {value<int>()}, value<tensorlease::cuda::Stream>())), tensorlease::Tensor);
  CALL((tensorlease::cuda::wait(value<const tensorlease::Tensor &>())), bool);
  CALL((tensorlease::cuda::wait(value<const tensorlease::Tensor &>(), value<tensorlease::Timeout>())), bool);
  CALL((tensorlease::cuda::collect(value<const tensorlease::Domain &>())), bool);
  CALL((tensorlease::cuda::collect(value<const tensorlease::Domain &>(), value<tensorlease::Timeout>())), bool);
}
