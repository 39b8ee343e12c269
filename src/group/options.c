#include "group/options.h"

#include "base/clock.h"
#include "group/mixed.h"

#include <stdio.h>
#include <strings.h>

#define END_OF(type, field) (offsetof(type, field) + sizeof(((type *)NULL)->field))
enum { LONGEST_STRUCT = 4096, MOST_DEVICES = 1024 };

/* A size of 0, as in a struct that was only zeroed, means the fields of the first release. Fields
 * from a later release may be there, but not set. */
static muster_status copy_struct(const char *type, const void *given, void *copy, size_t our_size,
                                 size_t first_size) {
    size_t size = *(const size_t *)given ? *(const size_t *)given : first_size;
    if (size < sizeof size || size > LONGEST_STRUCT)
        return mu_error(MUSTER_ERR_INVALID, "%s.size is %zu; set it to sizeof(%s)", type, size,
                        type);
    for (size_t at = our_size; at < size; at++) {
        if (((const char *)given)[at] != 0)
            return mu_error(MUSTER_ERR_UNSUPPORTED,
                            "%s has a field set that muster %s does not know", type,
                            muster_version());
    }
    memset(copy, 0, our_size);
    memcpy(copy, given, MU_MIN(size, our_size));
    return MUSTER_OK;
}

muster_status mu_call_convert(const muster_call *given, muster_call *call) {
    return copy_struct("muster_call", given, call, sizeof *call, END_OF(muster_call, flags));
}

static muster_status read_device(const char *given, mu_traits *traits) {
    char device[32];
    int64_t ordinal = -1;
    bool fits = mu_text_trim(given ? given : "", device, sizeof device);
    if (fits && (!*device || !strcasecmp(device, "cpu")))
        return MUSTER_OK;
    if (fits && (!strcasecmp(device, "cuda") ||
                 (!strncasecmp(device, "cuda:", strlen("cuda:")) &&
                  mu_text_to_integer(device + strlen("cuda:"), 0, MOST_DEVICES, &ordinal)))) {
        traits->has_gpu = true;
        traits->gpu.ordinal = (int)ordinal;
        return MUSTER_OK;
    }
    return mu_refuse_text("device", "\"cpu\", \"cuda\" or \"cuda:N\"", given);
}

static muster_status read_gpu_options(const muster_options *options, mu_traits *traits) {
    traits->gpu.min_ctas = options->min_ctas;
    traits->gpu.max_ctas = options->max_ctas;
    traits->gpu.high_priority = options->flags & MUSTER_HIGH_PRIORITY;
    traits->gpu.guards_streams = options->flags & MUSTER_GUARD_STREAMS;
    if (options->min_ctas < 0 || options->max_ctas < 0 ||
        (options->max_ctas > 0 && options->min_ctas > options->max_ctas))
        return mu_error(MUSTER_ERR_INVALID, "min_ctas %d and max_ctas %d are no range",
                        options->min_ctas, options->max_ctas);
    if (!traits->has_gpu && (options->min_ctas || options->max_ctas || traits->gpu.high_priority))
        return mu_error(MUSTER_ERR_INVALID,
                        "min_ctas, max_ctas and MUSTER_HIGH_PRIORITY need a \"cuda\" device");
    return mu_settings_override(&traits->settings, "MUSTER_GPU_LANES", "gpu_lanes",
                                options->gpu_lanes);
}

static muster_status read_options(const muster_options *given, muster_options *options,
                                  mu_traits *traits) {
    memset(traits, 0, sizeof *traits);
    MU_TRY(copy_struct("muster_options", given ? given : &(muster_options){0}, options,
                       sizeof *options, END_OF(muster_options, max_ctas)));
    MU_TRY(mu_settings_read(&traits->settings));
    if (options->timeout_ms < 0)
        return mu_error(MUSTER_ERR_INVALID,
                        "timeout_ms is negative; every operation has a deadline, however far");
    if (options->flags &
        ~(MUSTER_CHECK_NAN | MUSTER_HIGH_PRIORITY | MUSTER_GUARD_STREAMS | MU_MIXED_FLAGS))
        return mu_error(MUSTER_ERR_INVALID, "flags 0x%x hold an unknown option", options->flags);
    if (options->name && strlen(options->name) >= MU_NAME_CAPACITY)
        return mu_error(MUSTER_ERR_INVALID, "the name is longer than %d bytes",
                        MU_NAME_CAPACITY - 1);
    options->name = options->name && *options->name ? options->name : "world";
    options->timeout_ms = options->timeout_ms ? options->timeout_ms : traits->settings.timeout_ms;
    snprintf(traits->name, sizeof traits->name, "%s", options->name);
    traits->timeout_ns = mu_ms_to_ns(options->timeout_ms);
    traits->checks_nan = (options->flags & MUSTER_CHECK_NAN) || traits->settings.check_nan;
    MU_TRY(read_device(options->device, traits));
    return read_gpu_options(options, traits);
}

muster_status mu_options_read(const muster_options *given, bool joiner, muster_group **group,
                              mu_origin *origin) {
    muster_options options;
    if (!group)
        return mu_error(MUSTER_ERR_INVALID, "the place for the group is NULL");
    *group = NULL;
    MU_TRY(read_options(given, &options, &origin->traits));
    MU_TRY(mu_rendezvous_create(&options, &origin->traits.settings, joiner, &origin->rendezvous,
                                &origin->place));
    origin->traits.gpu.local_rank = origin->place.local_rank;
    muster_status status = mu_mixed_read_options(&options, joiner, origin);
    if (status != MUSTER_OK)
        mu_rendezvous_release(origin->rendezvous);
    return status;
}
