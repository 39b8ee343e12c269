/* What the CUDA stand-in exports, to programs and to the NCCL stand-in. */
#ifndef TESTS_GPU_STAND_IN_EXPORTS_H
#define TESTS_GPU_STAND_IN_EXPORTS_H

#include "stand_in/controls.h"

/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator */
#define STAND_IN_PROTOTYPE(name, parameters) int name parameters;

#pragma GCC visibility push(default)

MU_CUDA_CALLS(STAND_IN_PROTOTYPE)
MORE_CUDA_CALLS(STAND_IN_PROTOTYPE)

extern stand_in_controls stand_in;

/* Whether this is the call that is to fail. */
bool stand_in_fails(const char *call);
_Noreturn void stand_in_die(const char *misuse);
int stand_in_setting(const char *variable, int fallback);
/* For Python, which would otherwise have to know the layout of the controls. */
int stand_in_mappings(void);
/* Zeroed memory, or the process ends. */
void *stand_in_alloc(size_t bytes);
/* The current context's device; -1 if there is none. */
int stand_in_device(void);
/* For NCCL's own use, so they neither count nor fail. */
mu_context *stand_in_context(void);
void stand_in_adopt_context(mu_context *context);
mu_event *stand_in_make_event(void);
/* Counts streams in, or out. If the driver's pool must grow, that waits for all streams. */
void stand_in_count_streams(int change);
/* The device's thread calls `step` until it returns true. Kernels that share an `order` event run
 * one after another; it may be NULL. `release` is called once no run or graph needs `arg`. */
int stand_in_launch(mu_stream *stream, mu_event *order, bool (*step)(void *),
                    void (*release)(void *), void *arg);
/* The same for a kernel of many blocks. It takes the SMs that are free, and runs if it has any. */
int stand_in_launch_blocks(mu_stream *stream, int blocks, mu_event *order, bool (*step)(void *),
                           void (*release)(void *), void *arg);
/* These end the process unless a kernel on `device` may use the stream, or the memory. */
void stand_in_check_stream(mu_stream *stream, int device);
void stand_in_check_memory(const void *data, size_t bytes, int device);
stand_in_node *stand_in_get_node(void);
/* Waits for a copy on a stream of NCCL's own, as making a communicator or a connection does. */
void stand_in_use_queue(void);
/* Before a launch. If the threads' stacks must grow, that waits for all streams. */
void stand_in_need_stack(size_t bytes);
/* Waits for all that is on any stream, as freeing device memory does. */
void stand_in_drain(void);

#pragma GCC visibility pop

#endif
