#include "base/settings.h"

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

typedef struct setting {
    const char *variable;
    enum { MILLISECONDS, STREAMS, CHOICE, TEXT } type;
    size_t offset;
    size_t size;
    const char *choices[5]; /* in the order of their enum, then NULL */
} setting;

#define FIELD(name) offsetof(mu_settings, name), sizeof(((mu_settings *)NULL)->name)

static const setting table[] = {
    {"MUSTER_TIMEOUT_MS", MILLISECONDS, FIELD(timeout_ms), {NULL}},
    {"MUSTER_LIVENESS_MS", MILLISECONDS, FIELD(liveness_ms), {NULL}},
    {"MUSTER_GPU_STREAMS", STREAMS, FIELD(gpu_streams), {NULL}},
    {"MUSTER_NCCL_MODE", CHOICE, FIELD(nccl_mode), {"auto", "nonblocking", "blocking"}},
    {"MUSTER_GPU_TRANSPORT", CHOICE, FIELD(gpu_transport), {"auto", "nccl"}},
    {"MUSTER_GPU_LANES", CHOICE, FIELD(gpu_lanes), {"pair", "group"}},
    {"MUSTER_HOST_TRANSPORT", CHOICE, FIELD(host_transport), {"auto", "ucx"}},
    {"MUSTER_READ_IN_PLACE", CHOICE, FIELD(read_in_place), {"auto", "always"}},
    {"MUSTER_LOG", CHOICE, FIELD(log), {"off", "warn", "info", "debug"}},
    {"MUSTER_CHECK_NAN", CHOICE, FIELD(check_nan), {"0", "1"}},
    {"MUSTER_NCCL_LIBRARY", TEXT, FIELD(nccl_library), {NULL}},
    {"MUSTER_UCX_LIBRARY", TEXT, FIELD(ucx_library), {NULL}},
    {"MUSTER_TRACE_DIR", TEXT, FIELD(trace_dir), {NULL}},
    {"MUSTER_HOST_ID", TEXT, FIELD(host_id), {NULL}},
    {"MUSTER_TOKEN", TEXT, FIELD(token), {NULL}},
    {"MUSTER_INTERFACE", TEXT, FIELD(interface), {NULL}},
};

static muster_status refuse(const setting *row, const char *value) {
    char wanted[128];
    mu_text text = MU_TEXT(wanted);
    if (row->type == MILLISECONDS)
        mu_text_add(&text, "a whole number of milliseconds above 0");
    if (row->type == STREAMS)
        mu_text_add(&text, "a whole number from 1 to %d", MU_MOST_GPU_STREAMS);
    for (int i = 0; row->choices[i]; i++)
        mu_text_add(&text, "%s%s", i ? ", " : "one of ", row->choices[i]);
    return mu_refuse_text(row->variable, wanted, value);
}

static muster_status parse(const setting *row, const char *value, void *field) {
    char word[32];
    if (row->type == TEXT) {
        if (mu_text_trim(value, field, row->size))
            return MUSTER_OK;
        return mu_error(MUSTER_ERR_INVALID, "%s is longer than %zu bytes", row->variable,
                        row->size - 1);
    }
    if (!mu_text_trim(value, word, sizeof word))
        return refuse(row, value);
    int64_t highest = row->type == STREAMS ? MU_MOST_GPU_STREAMS : INT64_MAX;
    if (!*word || (row->type != CHOICE && mu_text_to_integer(word, 1, highest, field)))
        return MUSTER_OK;
    for (int i = 0; row->choices[i]; i++) {
        if (strcasecmp(word, row->choices[i]) == 0) {
            *(int *)field = i;
            return MUSTER_OK;
        }
    }
    return refuse(row, value);
}

muster_status mu_settings_read(mu_settings *settings) {
    *settings = (mu_settings){
        .timeout_ms = 600000, .liveness_ms = 10000, .gpu_streams = 512, .log = MUSTER_LOG_WARN};
    for (const setting *row = table; row < table + MU_LENGTH(table); row++) {
        const char *value = getenv(row->variable);
        if (value)
            MU_TRY(parse(row, value, (char *)settings + row->offset));
    }
    mu_log_set_level((muster_log_level)settings->log);
    return MUSTER_OK;
}

muster_status mu_settings_override(mu_settings *settings, const char *variable, const char *option,
                                   const char *value) {
    const setting *found = table;
    while (strcmp(found->variable, variable) != 0)
        found++;
    setting row = *found;
    row.variable = option;
    return value ? parse(&row, value, (char *)settings + row.offset) : MUSTER_OK;
}
