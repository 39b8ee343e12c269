/* The MUSTER_* environment variables. */
#ifndef MU_BASE_SETTINGS_H
#define MU_BASE_SETTINGS_H

#include "muster.h"

enum { MU_NCCL_AUTO, MU_NCCL_NONBLOCKING, MU_NCCL_BLOCKING };
enum { MU_GPU_TRANSPORT_AUTO, MU_GPU_TRANSPORT_NCCL };
enum { MU_PAIR_LANES, MU_GROUP_LANES };
enum { MU_HOST_TRANSPORT_AUTO, MU_HOST_TRANSPORT_UCX };
enum { MU_READ_IN_PLACE_AUTO, MU_READ_IN_PLACE_ALWAYS };

#define MU_PATH_CAPACITY 1024
#define MU_WORD_CAPACITY 256
#define MU_MOST_GPU_STREAMS 4096

/* An unset text is empty. */
typedef struct mu_settings {
    int64_t timeout_ms;
    int64_t liveness_ms;
    int64_t gpu_streams;
    int nccl_mode;
    int gpu_transport;
    int gpu_lanes;
    int host_transport;
    int read_in_place;
    int log;
    int check_nan;
    char nccl_library[MU_PATH_CAPACITY];
    char ucx_library[MU_PATH_CAPACITY];
    char trace_dir[MU_PATH_CAPACITY];
    char host_id[MU_WORD_CAPACITY];
    char token[MU_WORD_CAPACITY];
    char interface[MU_WORD_CAPACITY];
} mu_settings;

/* Reads them all, and applies MUSTER_LOG. */
muster_status mu_settings_read(mu_settings *settings);
/* For an option that stands for a variable, and takes the same values. Errors name the option. */
muster_status mu_settings_override(mu_settings *settings, const char *variable, const char *option,
                                   const char *value);

#endif
