/* Data-parallel training. Each rank takes a share of every batch, and a layer's gradients are
 * summed while the backward pass goes on through the layers below it.
 *
 *     muster run -n 4 -- example_data_parallel */
#include "check.h"
#include "network.h"

static muster_work *start_summing(muster_group *group, float *data, size_t count) {
    muster_work *work = NULL;
    check(muster_all_reduce(group, data, data, count, MUSTER_F32, MUSTER_SUM,
                            MUSTER_CALL(.work = &work)));
    return work;
}

static void finish(muster_work *work) {
    check(muster_work_wait(work, MUSTER_FOREVER));
    muster_work_release(work);
}

static void take_step(muster_group *group, network *net, pass *work) {
    range samples = share_of(BATCH, muster_group_rank(group), muster_group_size(group));
    forward(net, work, ALL_LAYERS, samples);
    measure_loss(work, samples);
    muster_work *loss = start_summing(group, &work->loss, 1);
    muster_work *gradients[LAYERS];
    for (int layer = LAYERS - 1; layer >= 0; layer--) {
        backward(net, work, (range){layer, layer + 1}, samples);
        gradients[layer] = start_summing(group, work->gradients[layer], LAYER_PARAMETERS);
    }
    finish(loss);
    /* Every rank gets the same bits from a sum, so their networks never drift apart. */
    for (int layer = LAYERS - 1; layer >= 0; layer--) {
        finish(gradients[layer]);
        update(net, work, (range){layer, layer + 1});
    }
}

int main(void) {
    static network net;
    static pass work;
    muster_group *group = NULL;
    check(muster_group_open(MUSTER_OPTIONS(.name = "data parallel"), &group));
    network_init(&net); /* meanwhile the group forms */
    bool reports = muster_group_rank(group) == 0;
    for (int step = 0; step < STEPS; step++) {
        pass_begin(&work, step);
        take_step(group, &net, &work);
        if (reports)
            print_progress(&work, muster_group_size(group));
    }
    check(muster_group_close(group));
    return reports && !matches_one_process(work.loss, ROUNDING_TOLERANCE);
}
