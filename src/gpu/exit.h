/* exit() unloads NCCL's CUDA runtime, which crashes a thread that is freeing a communicator. So
 * exit waits a while for such threads, and from then on no more of them begin. */
#ifndef MU_GPU_EXIT_H
#define MU_GPU_EXIT_H

#include <stdbool.h>

/* After NCCL has first used CUDA, since the handler that is registered last runs first. */
void mu_exit_watch(void);
/* Makes exit wait for mu_exit_allow. False, and without effect, if it has begun. */
bool mu_exit_defer(void);
void mu_exit_allow(void);
bool mu_exit_has_begun(void);

#endif
