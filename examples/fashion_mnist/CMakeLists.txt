find_package(ZLIB REQUIRED)
find_package(CLI11 CONFIG REQUIRED)

add_library(fashion_mnist_feed STATIC feed.cpp)
target_include_directories(fashion_mnist_feed PUBLIC .)
target_link_libraries(fashion_mnist_feed PUBLIC tensorlease::tensorlease)

add_executable(fashion_mnist_loader loader.cpp dataset.cpp)
target_link_libraries(fashion_mnist_loader PRIVATE fashion_mnist_feed ZLIB::ZLIB)

add_executable(fashion_mnist_trainer trainer.cpp softmax.cpp)
target_link_libraries(fashion_mnist_trainer PRIVATE fashion_mnist_feed CLI11::CLI11)
# This flag enables `#pragma omp simd`. It links no OpenMP runtime and starts no thread.
target_compile_options(fashion_mnist_trainer PRIVATE -fopenmp-simd)
