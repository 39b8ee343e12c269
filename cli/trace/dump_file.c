#include "trace/dump_file.h"

#include "common/text.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define MOST_BYTES ((off_t)DUMP_MOST_MIB << 20)
#define LONGEST_US 1e15
#define UTF8_MARK "\xef\xbb\xbf"

bool trace_complain(const char *path, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("muster trace: ", stderr);
    cli_print_quoted(stderr, path);
    fputs(": ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    return false;
}

static bool read_open_file(const char *path, FILE *file, char **text, size_t *length) {
    struct stat facts;
    if (fstat(fileno(file), &facts) != 0)
        return trace_complain(path, "%s", strerror(errno));
    if (facts.st_size > MOST_BYTES)
        return trace_complain(path, "a dump has at most %d MiB", DUMP_MOST_MIB);
    *text = calloc(facts.st_size + 1, 1);
    if (!*text)
        return trace_complain(path, "out of memory");
    *length = fread(*text, 1, facts.st_size, file);
    return !ferror(file) || trace_complain(path, "%s", strerror(errno));
}

static bool read_whole(const char *path, char **text, size_t *length) {
    FILE *file = fopen(path, "re");
    if (!file)
        return trace_complain(path, "%s", strerror(errno));
    bool was_read = read_open_file(path, file, text, length);
    fclose(file);
    return was_read && *text;
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static const char *what_else_it_is(const char *text, size_t length) {
    if (length == 0)
        return "it is empty";
    if (starts_with(text, "\x80"))
        return "it is a pickle, which is for torchfrtrace; give the rank_N.json files";
    if (starts_with(text, "\x1f\x8b"))
        return "it is compressed; gunzip it first";
    if (starts_with(text, "\xff\xfe") || starts_with(text, "\xfe\xff") ||
        (length > 1 && !(text[0] && text[1])))
        return "it is UTF-16 or binary, and a dump is UTF-8";
    return NULL;
}

static bool parse(const char *path, const char *text, size_t length, json *root) {
    const char *problem = what_else_it_is(text, length);
    if (problem)
        return trace_complain(path, "not a dump: %s", problem);
    size_t mark = starts_with(text, UTF8_MARK) ? strlen(UTF8_MARK) : 0;
    problem = json_check(text + mark, length - mark, root);
    if (!problem)
        return true;
    size_t line = 1;
    for (const char *at = text; at < root->end; at++)
        line += *at == '\n';
    return trace_complain(path, "damaged, or not JSON: %s (line %zu, byte %td)", problem, line,
                          root->end - text);
}

static bool read_time(json value, int64_t *ns) {
    char digits[20];
    if (!json_to_text(value, digits, sizeof digits) || !digits[0] ||
        digits[strspn(digits, "0123456789")])
        return false;
    *ns = strtoll(digits, NULL, 10);
    return *ns < INT64_MAX;
}

static bool read_id(json value, char *id, size_t capacity) {
    return json_to_text(value, id, capacity) && strspn(id, "0123456789abcdef") == capacity - 1;
}

/* Dumps of release 0.1.0 lack these members. Returns the name of one that is wrong. */
static const char *read_naming(json from, dump_header *to) {
    json description = json_member(from, "description");
    json job_rank = json_member(from, "job_rank");
    to->job_rank = to->rank;
    if (description.start && !json_to_text(description, to->description, sizeof to->description))
        return "description";
    if (job_rank.start && !json_to_integer(job_rank, 0, INT32_MAX, &to->job_rank))
        return "job_rank";
    if (!to->description[0])
        memcpy(to->description, to->group, sizeof to->description);
    return NULL;
}

/* Returns the name of the first member that is missing or wrong. */
static const char *read_header(json from, dump_header *to) {
    const char *key = NULL;
    bool valid =
        json_to_text(json_member(from, key = "group"), to->group, sizeof to->group) &&
        json_to_text(json_member(from, key = "host"), to->host, sizeof to->host) &&
        json_to_text(json_member(from, key = "error"), to->error, sizeof to->error) &&
        read_id(json_member(from, key = "group_id"), to->group_id, sizeof to->group_id) &&
        json_to_integer(json_member(from, key = "world_size"), 1, INT32_MAX, &to->world_size) &&
        json_to_integer(json_member(from, key = "rank"), 0, to->world_size - 1, &to->rank) &&
        json_to_integer(json_member(from, key = "pid"), 0, INT32_MAX, &to->pid) &&
        read_time(json_member(from, key = "origin_ns"), &to->origin_ns) &&
        read_time(json_member(from, key = "dumped_ns"), &to->dumped_ns);
    return valid ? read_naming(from, to) : key;
}

static bool read_state(json value, char *state, size_t capacity) {
    return json_to_text(value, state, capacity) &&
           (!strcmp(state, "posted") || !strcmp(state, "submitted") || !strcmp(state, "done") ||
            !strcmp(state, "failed"));
}

/* Returns the name of the first member that is missing or wrong. */
static const char *read_operation(dump_operation *to) {
    const char *key = NULL;
    json from = to->event;
    to->arguments = json_member(from, "args");
    bool valid =
        json_to_text(json_member(from, key = "name"), to->name, sizeof to->name) &&
        read_state(json_member(to->arguments, key = "state"), to->state, sizeof to->state) &&
        json_to_integer(json_member(from, key = "tid"), 1, DUMP_MOST_LANES, &to->lane) &&
        json_to_number(json_member(from, key = "ts"), 0, LONGEST_US, &to->start_us) &&
        json_to_number(json_member(from, key = "dur"), 0, LONGEST_US, &to->duration_us);
    return valid ? NULL : key;
}

static bool is_metadata(json event) {
    char phase[2];
    return json_to_text(json_member(event, "ph"), phase, sizeof phase) && phase[0] == 'M';
}

static bool next_event(const dump_file *dump, dump_operation *operation) {
    do
        operation->event = json_next(dump->events, operation->event);
    while (operation->event.start && is_metadata(operation->event));
    return operation->event.start;
}

bool dump_next_operation(const dump_file *dump, dump_operation *operation) {
    return next_event(dump, operation) && !read_operation(operation);
}

static bool check_operations(const char *path, const dump_file *dump) {
    dump_operation operation = {0};
    if (!json_is_array(dump->events))
        return trace_complain(path, "damaged: it has no list of \"traceEvents\"");
    for (size_t number = 1; next_event(dump, &operation); number++) {
        const char *key = read_operation(&operation);
        if (key)
            return trace_complain(path, "damaged: operation %zu has no valid \"%s\"", number, key);
    }
    return true;
}

static bool interpret(const char *path, json root, dump_file *dump) {
    json header = json_member(root, "muster");
    int64_t version = 0;
    if (json_member(root, "muster_merged").start)
        return trace_complain(path, "not a dump: it is a timeline that is merged already");
    if (!json_to_integer(json_member(header, "version"), 1, INT32_MAX, &version))
        return trace_complain(path, "not a dump: it has no \"muster\" member with a \"version\"");
    if (version > DUMP_VERSION)
        return trace_complain(path,
                              "its format is version %" PRId64
                              ", and this muster reads up to %d; use a newer one",
                              version, DUMP_VERSION);
    const char *key = read_header(header, &dump->header);
    if (key)
        return trace_complain(path, "damaged: its header has no valid \"%s\"", key);
    dump->job_ranks = json_member(header, "job_ranks");
    dump->events = json_member(root, "traceEvents");
    return check_operations(path, dump);
}

bool dump_open(const char *path, dump_file *dump) {
    size_t length = 0;
    json root = {NULL, NULL};
    *dump = (dump_file){.text = NULL};
    if (read_whole(path, &dump->text, &length) && parse(path, dump->text, length, &root) &&
        interpret(path, root, dump))
        return true;
    dump_close(dump);
    return false;
}

void dump_close(dump_file *dump) {
    free(dump->text);
    dump->text = NULL;
}
