#include "network.h"

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define LEARNING_RATE 0.02f
#define MOMENTUM 0.9f

enum { ROW = WIDTH + 1, BIAS = WIDTH };

range share_of(int total, int index, int parts) {
    return (range){total * index / parts, total * (index + 1) / parts};
}

/* Between -1 and 1. */
static float next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (float)(*state >> 40) / (1 << 23) - 1;
}

void network_init(network *net) {
    uint64_t state = 1;
    memset(net, 0, sizeof *net);
    for (int layer = 0; layer < LAYERS; layer++) {
        for (int i = 0; i < LAYER_PARAMETERS; i++)
            net->parameters[layer][i] = next_random(&state) * sqrtf(3.0f / WIDTH);
    }
}

/* A sample is a point (x, y), padded with zeros. The prediction is the first output. */
static float surface(const float *point) {
    return sinf(point[0]) * cosf(point[1]);
}

void pass_begin(pass *work, int step) {
    uint64_t state = (uint64_t)(step + 1) * 0x9e3779b97f4a7c15u;
    memset(work, 0, sizeof *work);
    work->step = step;
    for (int sample = 0; sample < BATCH; sample++) {
        work->activations[0][sample][0] = 2.5f * next_random(&state);
        work->activations[0][sample][1] = 2.5f * next_random(&state);
    }
}

static void forward_sample(const float *parameters, const float *in, float *out) {
    for (int row = 0; row < WIDTH; row++) {
        float sum = parameters[row * ROW + BIAS];
        for (int column = 0; column < WIDTH; column++)
            sum += parameters[row * ROW + column] * in[column];
        out[row] = tanhf(sum);
    }
}

void forward(const network *net, pass *work, range layers, range samples) {
    for (int layer = layers.first; layer < layers.end; layer++) {
        for (int sample = samples.first; sample < samples.end; sample++)
            forward_sample(net->parameters[layer], work->activations[layer][sample],
                           work->activations[layer + 1][sample]);
    }
}

void measure_loss(pass *work, range samples) {
    for (int sample = samples.first; sample < samples.end; sample++) {
        float miss = work->activations[LAYERS][sample][0] - surface(work->activations[0][sample]);
        work->loss += miss * miss / BATCH;
        work->errors[LAYERS][sample][0] = 2 * miss / BATCH;
    }
}

static void backward_sample(const float *parameters, pass *work, int layer, int sample) {
    for (int row = 0; row < WIDTH; row++) {
        float out = work->activations[layer + 1][sample][row];
        float error = work->errors[layer + 1][sample][row] * (1 - out * out);
        float *gradients = &work->gradients[layer][row * ROW];
        gradients[BIAS] += error;
        for (int column = 0; column < WIDTH; column++) {
            gradients[column] += error * work->activations[layer][sample][column];
            work->errors[layer][sample][column] += error * parameters[row * ROW + column];
        }
    }
}

void backward(const network *net, pass *work, range layers, range samples) {
    for (int layer = layers.end - 1; layer >= layers.first; layer--) {
        for (int sample = samples.first; sample < samples.end; sample++)
            backward_sample(net->parameters[layer], work, layer, sample);
    }
}

void compute_gradients(const network *net, pass *work, range samples) {
    forward(net, work, ALL_LAYERS, samples);
    measure_loss(work, samples);
    backward(net, work, ALL_LAYERS, samples);
}

void update(network *net, const pass *work, range layers) {
    for (int layer = layers.first; layer < layers.end; layer++) {
        for (int i = 0; i < LAYER_PARAMETERS; i++) {
            net->momenta[layer][i] = MOMENTUM * net->momenta[layer][i] + work->gradients[layer][i];
            net->parameters[layer][i] -= LEARNING_RATE * net->momenta[layer][i];
        }
    }
}

void print_progress(const pass *work, int ranks) {
    if (work->step % 40 == 0 || work->step == STEPS - 1) {
        printf("step %3d on %d rank%s: loss %.6f\n", work->step, ranks, ranks == 1 ? "" : "s",
               work->loss);
        fflush(stdout);
    }
}

bool matches_one_process(float loss, float tolerance) {
    static network net;
    static pass work;
    network_init(&net);
    for (int step = 0; step < STEPS; step++) {
        pass_begin(&work, step);
        compute_gradients(&net, &work, (range){0, BATCH});
        update(&net, &work, ALL_LAYERS);
    }
    bool matches = fabsf(loss - work.loss) <= tolerance * work.loss;
    printf("final loss %.9g, and in one process %.9g: %s\n", loss, work.loss,
           loss == work.loss ? "equal"
           : matches         ? "equal but for rounding"
                             : "DIFFERENT");
    return matches;
}
