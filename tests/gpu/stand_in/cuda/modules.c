/* The one module that muster loads. Its PTX is not run, but the C that it was compiled from. */
#include "stand_in/cuda/device.h"

#include "gpu/ipc/kernel/reduce.h"

#include <stdlib.h>
#include <string.h>

struct mu_function {
    bool is_in_module;
};

struct mu_module {
    mu_function kernel;
};

typedef struct launch {
    mu_kernel_arguments arguments;
    size_t threads;
} launch;

int cuModuleLoadData(mu_module **module, const void *image) {
    BEGIN_CALL();
    int result = strstr(image, ".version") ? capture_check_safe() : INVALID_PTX;
    if (result == MU_CUDA_SUCCESS) {
        device_quiesce();
        *module = stand_in_alloc(sizeof **module);
        (*module)->kernel.is_in_module = strstr(image, ".entry " MU_KERNEL_NAME "(");
        stand_in.live_objects++;
    }
    return device_unlock(result);
}

int cuModuleUnload(mu_module *module) {
    free(module);
    stand_in.live_objects--;
    return RELEASED();
}

int cuModuleGetFunction(mu_function **function, mu_module *module, const char *name) {
    BEGIN_CALL();
    if (!module->kernel.is_in_module || strcmp(name, MU_KERNEL_NAME) != 0)
        return device_unlock(NOT_FOUND);
    *function = &module->kernel;
    return device_unlock(MU_CUDA_SUCCESS);
}

static void check_buffer(const mu_kernel_arguments *arguments, const void *data) {
    size_t alignment = arguments->wide_units ? MU_KERNEL_WIDE_BYTES : arguments->element_size;
    if (!memory_find(data, arguments->count * arguments->element_size))
        stand_in_die("the kernel reaches outside its memory");
    if ((uintptr_t)data % alignment)
        stand_in_die("the kernel uses a misaligned address");
}

static bool run(void *arg) {
    const launch *kernel = arg;
    const mu_kernel_arguments *arguments = &kernel->arguments;
    check_buffer(arguments, arguments->out);
    for (int source = 0; source < arguments->source_count; source++)
        check_buffer(arguments, arguments->sources[source]);
    for (size_t thread = 0; thread < kernel->threads; thread++)
        mu_kernel_thread(arguments, thread, kernel->threads);
    return true;
}

int cuLaunchKernel(mu_function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   mu_stream *stream, void **parameters, void **extra) {
    if (!function->is_in_module || grid_x < 1 || grid_x > INT32_MAX || block_x < 1 ||
        block_x > 1024 || grid_y * grid_z * block_y * block_z != 1 || shared_bytes || extra)
        return MU_CUDA_INVALID_VALUE;
    BEGIN_CALL();
    if (!stream_is_on(device_resolve(stream), stand_in_device()))
        return device_unlock(INVALID_HANDLE);
    launch *kernel = stand_in_alloc(sizeof *kernel);
    *kernel = (launch){*(mu_kernel_arguments *)parameters[0], (size_t)grid_x * block_x};
    mu_cuda_graph *graph = device_resolve(stream)->graph;
    if (graph)
        graph_own(graph, free, kernel);
    device_queue(stream, (command){.kind = KERNEL,
                                   .step = run,
                                   .release = graph ? NULL : free,
                                   .to = kernel,
                                   .device = stand_in_device(),
                                   .blocks = 1});
    return device_unlock(MU_CUDA_SUCCESS);
}
