/* The network that the examples train: six dense layers that learn a wavy surface from points on
 * it. Weights and samples are pseudo-random and the same in every process. */
#ifndef EXAMPLES_NETWORK_H
#define EXAMPLES_NETWORK_H

#include <stdbool.h>

enum {
    LAYERS = 6,
    WIDTH = 16,
    LAYER_PARAMETERS = WIDTH * (WIDTH + 1), /* a row of weights and a bias for each output */
    BATCH = 64,
    STEPS = 200
};

typedef struct network {
    float parameters[LAYERS][LAYER_PARAMETERS];
    float momenta[LAYERS][LAYER_PARAMETERS];
} network;

/* What one step computes. Row n of `activations` enters
 * layer n, and row n of `errors` is the loss's gradient with respect to it. */
typedef struct pass {
    int step;
    float activations[LAYERS + 1][BATCH][WIDTH];
    float errors[LAYERS + 1][BATCH][WIDTH];
    float gradients[LAYERS][LAYER_PARAMETERS];
    float loss;
} pass;

/* From `first` up to, but without, `end`. */
typedef struct range {
    int first;
    int end;
} range;

#define ALL_LAYERS ((range){0, LAYERS})
/* Ranks that share a batch add its gradients in another order than one process does. */
#define ROUNDING_TOLERANCE 1e-3f

/* Part `index` of `total` things that are shared out into `parts`. */
range share_of(int total, int index, int parts);

void network_init(network *net);
/* Loads the step's batch, and clears the gradients and the loss. */
void pass_begin(pass *work, int step);
void forward(const network *net, pass *work, range layers, range samples);
/* Adds the samples' part of the batch's mean squared error to the loss, and starts their errors. */
void measure_loss(pass *work, range samples);
/* Adds the samples' part to the layers' gradients. */
void backward(const network *net, pass *work, range layers, range samples);
/* All three, through every layer. */
void compute_gradients(const network *net, pass *work, range samples);
void update(network *net, const pass *work, range layers);

void print_progress(const pass *work, int ranks);
/* Trains in this process alone, and says whether it ends within `tolerance` of `loss`, relatively.
 */
bool matches_one_process(float loss, float tolerance);

#endif
