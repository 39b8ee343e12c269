#include "peer.h"

int main(int argc, char **argv) {
    return peer_main(&bench_nccl, argc, argv);
}
