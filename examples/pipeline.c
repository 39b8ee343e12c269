/* Pipeline-parallel training. Each rank holds some of the layers; activations travel forwards and
 * their gradients backwards, a micro-batch at a time. The loss must equal that of one process.
 *
 *     muster run -n 3 -- example_pipeline [cpu | cuda]
 *
 * With `cuda` everything that ranks exchange goes from device memory to device memory. The
 * arithmetic stays on the host, so that the example needs no CUDA compiler. */
#include "check.h"
#include "gpu_memory.h"
#include "network.h"

#include <string.h>

enum { MICRO_BATCHES = 4, MESSAGE_FLOATS = BATCH / MICRO_BATCHES * WIDTH };

typedef struct stage {
    muster_group *group;
    int rank;
    int size;
    range layers;
    network net;
    pass work;
    char *mirror; /* on a GPU: device memory that is laid out like `work` */
} stage;

/* Where a part of the stage's pass lies for muster. */
static void *travelling(stage *self, float *data) {
    return self->mirror ? self->mirror + ((char *)data - (char *)&self->work) : (void *)data;
}

/* Returns at once, so the stage works on while the data travels. The step's flush waits for it. */
static void pass_on(stage *self, float *data, int peer) {
    muster_work *work = NULL;
    if (self->mirror)
        gpu_upload(travelling(self, data), data, MESSAGE_FLOATS * sizeof *data);
    check(muster_send(self->group, travelling(self, data), MESSAGE_FLOATS, MUSTER_F32, peer,
                      MUSTER_CALL(.work = &work)));
    muster_work_release(work);
}

static void take_in(stage *self, float *data, int peer) {
    muster_work *work = NULL;
    check(muster_recv(self->group, travelling(self, data), MESSAGE_FLOATS, MUSTER_F32, peer,
                      MUSTER_CALL(.work = &work)));
    check(muster_work_wait(work, MUSTER_FOREVER));
    muster_work_release(work);
    if (self->mirror)
        gpu_download(data, travelling(self, data), MESSAGE_FLOATS * sizeof *data);
}

static bool is_last(const stage *self) {
    return self->rank == self->size - 1;
}

static void run_forward(stage *self, range samples) {
    pass *work = &self->work;
    if (self->rank > 0)
        take_in(self, work->activations[self->layers.first][samples.first], self->rank - 1);
    forward(&self->net, work, self->layers, samples);
    if (is_last(self))
        measure_loss(work, samples);
    else
        pass_on(self, work->activations[self->layers.end][samples.first], self->rank + 1);
}

static void run_backward(stage *self, range samples) {
    pass *work = &self->work;
    if (!is_last(self))
        take_in(self, work->errors[self->layers.end][samples.first], self->rank + 1);
    backward(&self->net, work, self->layers, samples);
    if (self->rank > 0)
        pass_on(self, work->errors[self->layers.first][samples.first], self->rank - 1);
}

static void train(stage *self) {
    network_init(&self->net);
    for (int step = 0; step < STEPS; step++) {
        pass_begin(&self->work, step);
        for (int micro = 0; micro < MICRO_BATCHES; micro++)
            run_forward(self, share_of(BATCH, micro, MICRO_BATCHES));
        for (int micro = 0; micro < MICRO_BATCHES; micro++)
            run_backward(self, share_of(BATCH, micro, MICRO_BATCHES));
        check(muster_group_flush(self->group));
        update(&self->net, &self->work, self->layers);
        if (is_last(self))
            print_progress(&self->work, self->size);
    }
}

/* For demo.sh. */
static int print_usable_gpus(void) {
    char found[512];
    check(muster_probe("cuda", found, sizeof found));
    check(muster_probe("nccl", found, sizeof found));
    printf("%d\n", gpu_count());
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    static stage self;
    const char *device = argc > 1 ? argv[1] : "cpu";
    if (strcmp(device, "--count-gpus") == 0)
        return print_usable_gpus();
    check(muster_group_open(MUSTER_OPTIONS(.name = "pipeline", .device = device), &self.group));
    check(muster_group_ready(self.group, MUSTER_FOREVER));
    self.rank = muster_group_rank(self.group);
    self.size = muster_group_size(self.group);
    self.layers = share_of(LAYERS, self.rank, self.size);
    if (muster_group_device(self.group) >= 0) {
        gpu_use(muster_group_device(self.group));
        self.mirror = gpu_allocate(sizeof self.work);
    }
    train(&self);
    check(muster_group_close(self.group));
    if (self.mirror)
        gpu_free(self.mirror);
    return is_last(&self) && !matches_one_process(self.work.loss, 0);
}
