// What differs between PyTorch's releases. MUSTER_TORCH_RELEASE is 208 for 2.8, and so on.
#pragma once

#if MUSTER_TORCH_RELEASE >= 209
#define OVERRIDE_SINCE_2_9 override
#else
#define OVERRIDE_SINCE_2_9
#endif

#if MUSTER_TORCH_RELEASE >= 210
#define OVERRIDE_SINCE_2_10 override
#else
#define OVERRIDE_SINCE_2_10
#endif
