// SPDX-License-Identifier: Apache-2.0
// `to_dlpack` and `from_dlpack`, together with the CUDA calls that their GPU tensors need. Both are
// templates over the structs of whichever `dlpack.h` the program already uses: `DLManagedTensor`,
// or from version 1.0 also `DLManagedTensorVersioned`.
#pragma once

#include "tensorlease/cuda.hpp"
#include "tensorlease/from_dlpack.hpp"
