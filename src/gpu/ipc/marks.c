/* Waits between this process's own streams.
 *
 * While any stream waits for an event, the GPU stays with the process until its time slice ends,
 * though the event may depend on a peer that needs the GPU. A wait for a word gives it up at once.
 * So each of a task's events has a word that is written just before it and waited for first. The
 * events alone would be correct, and are all that a task has if it cannot get words. */
#include "gpu/ipc/state.h"

enum { MOST_MARKED_TASKS = 8192 };
#define MARKS_BYTES (sizeof(uint32_t) * MU_MARK_COUNT * MOST_MARKED_TASKS)

muster_status mu_marks_allocate(mu_ipc *ipc) {
    void *words = NULL;
    MU_TRY(
        MU_CUDA(ipc->cuda, cuMemHostAlloc, &words, MARKS_BYTES, MU_CUDA_HOST_PORTABLE_AND_MAPPED));
    ipc->marks = memset(words, 0, MARKS_BYTES);
    return MUSTER_OK;
}

/* Freeing waits for the streams that have yet to pass a word. */
void mu_marks_free(mu_ipc *ipc) {
    while (ipc->mark_users > 0)
        mu_sleep_until(mu_now() + MU_MS);
    if (ipc->marks)
        ipc->cuda->cuMemFreeHost((void *)ipc->marks);
}

static bool has_words(mu_ipc *ipc, mu_task *task) {
    if (!task->marks && ipc->marked_tasks < MOST_MARKED_TASKS) {
        int index = ipc->marked_tasks++;
        task->marks = index < MOST_MARKED_TASKS ? ipc->marks + index * MU_MARK_COUNT : NULL;
    }
    return task->marks != NULL;
}

/* The task's last use is over, so its word holds the last value that was written to it. */
muster_status mu_ipc_mark(mu_task *task, mu_mark mark, mu_stream *stream) {
    mu_ipc *ipc = task->lane->gpu->ipc;
    muster_status status = MUSTER_OK;
    if (task->use.graph || task->use.direct)
        return MUSTER_OK;
    ipc->mark_users++;
    if (!ipc->gpu->stopping && has_words(ipc, task)) {
        uint32_t value = task->marks[mark] + 1;
        status = MU_CUDA(ipc->cuda, cuStreamWriteValue32_v2, stream, (void *)&task->marks[mark],
                         value, 0);
        task->use.ipc.marked[mark] = status == MUSTER_OK ? value : 0;
    }
    ipc->mark_users--;
    return status;
}

muster_status mu_ipc_await_mark(const mu_task *task, mu_mark mark, mu_stream *stream) {
    mu_ipc *ipc = task->lane->gpu->ipc;
    muster_status status = MUSTER_OK;
    uint32_t value = task->use.ipc.marked[mark];
    if (!value)
        return MUSTER_OK;
    ipc->mark_users++;
    if (!ipc->gpu->stopping && task->marks[mark] != value)
        status = MU_CUDA(ipc->cuda, cuStreamWaitValue32_v2, stream, (void *)&task->marks[mark],
                         value, MU_CUDA_WAIT_AT_LEAST);
    ipc->mark_users--;
    return status;
}
