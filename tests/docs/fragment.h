/* What the manual's fragments of C may use without declaring it. */
#include <muster.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern muster_group *group, *g;
extern muster_work *work;
extern muster_status status;
extern void *stream;
extern float *in, *out, *data, *grads, *gradients;
extern size_t count;
extern int rank, size, peer, r, n;
extern const char *text;
