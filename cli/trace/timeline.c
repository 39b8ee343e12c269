#include "trace/timeline.h"

#include "common/text.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

typedef struct timeline {
    FILE *out;
    int64_t origin_ns;
    int64_t last_track;
    const char *separator;
} timeline;

static void begin_event(timeline *line, const char *phase, const char *name, size_t process) {
    fprintf(line->out, "%s\n{\"ph\":\"%s\",\"name\":", line->separator, phase);
    cli_print_quoted(line->out, name);
    fprintf(line->out, ",\"pid\":%zu", process);
    line->separator = ",";
}

static void end_with_argument(timeline *line, const char *key, const char *text) {
    fprintf(line->out, ",\"args\":{\"%s\":", key);
    cli_print_quoted(line->out, text);
    fputs("}}", line->out);
}

/* Process ids repeat from one machine to the next, so the trace numbers processes itself. */
static size_t process_number(const catalog *found, const dump_header *header) {
    size_t first = 0;
    while (found->entries[first].header.pid != header->pid ||
           strcmp(found->entries[first].header.host, header->host) != 0)
        first++;
    return first + 1;
}

static void name_process(timeline *line, const dump_header *header, size_t process) {
    char name[sizeof header->host + 64];
    snprintf(name, sizeof name, "rank %" PRId64 " (host %s, pid %" PRId64 ")", header->job_rank,
             header->host, header->pid);
    begin_event(line, "M", "process_name", process);
    end_with_argument(line, "name", name);
    begin_event(line, "M", "process_sort_index", process);
    fprintf(line->out, ",\"args\":{\"sort_index\":%zu}}", process);
}

static void add_track(timeline *line, const dump_header *header, size_t process) {
    char name[sizeof header->description + 64];
    snprintf(name, sizeof name, "%s (%.4s), rank %" PRId64, header->description, header->group_id,
             header->job_rank);
    begin_event(line, "M", "thread_name", process);
    fprintf(line->out, ",\"tid\":%" PRId64, ++line->last_track);
    end_with_argument(line, "name", name);
}

static double microseconds_in(const timeline *line, int64_t ns) {
    return ns > line->origin_ns ? (double)(ns - line->origin_ns) / 1000 : 0;
}

static void add_operations(timeline *line, const dump_file *dump, size_t process) {
    int64_t before_first_track = line->last_track;
    dump_operation operation = {0};
    add_track(line, &dump->header, process);
    while (dump_next_operation(dump, &operation)) {
        while (line->last_track < before_first_track + operation.lane)
            add_track(line, &dump->header, process);
        begin_event(line, "X", operation.name, process);
        fprintf(line->out, ",\"tid\":%" PRId64 ",\"ts\":%.3f,\"dur\":%.3f,\"args\":%.*s}",
                before_first_track + operation.lane,
                microseconds_in(line, dump->header.origin_ns) + operation.start_us,
                operation.duration_us, (int)(operation.arguments.end - operation.arguments.start),
                operation.arguments.start);
    }
    if (dump->header.error[0]) {
        begin_event(line, "i", "group failed", process);
        fprintf(line->out, ",\"s\":\"p\",\"ts\":%.3f",
                microseconds_in(line, dump->header.dumped_ns));
        end_with_argument(line, "error", dump->header.error);
    }
}

static bool add_dump(timeline *line, const catalog *found, size_t index) {
    const catalog_entry *entry = &found->entries[index];
    dump_file dump;
    if (!dump_open(entry->path, &dump))
        return false;
    size_t process = process_number(found, &entry->header);
    if (process == index + 1)
        name_process(line, &dump.header, process);
    add_operations(line, &dump, process);
    dump_close(&dump);
    return true;
}

bool timeline_write(const catalog *found, const char *path) {
    /* A viewer takes a track whose number is its process's for the main thread. */
    timeline line = {fopen(path, "we"), INT64_MAX, (int64_t)found->count, ""};
    if (!line.out)
        return trace_complain(path, "cannot write it: %s", strerror(errno));
    for (size_t i = 0; i < found->count; i++) {
        if (found->entries[i].header.origin_ns < line.origin_ns)
            line.origin_ns = found->entries[i].header.origin_ns;
    }
    fprintf(line.out,
            "{\"muster_merged\":{\"version\":%d,\"origin_ns\":\"%" PRId64
            "\"},\n\"displayTimeUnit\":\"ns\",\"traceEvents\":[",
            DUMP_VERSION, line.origin_ns);
    bool whole = true;
    for (size_t i = 0; i < found->count; i++)
        whole &= add_dump(&line, found, i);
    fputs("\n]}\n", line.out);
    bool failed = ferror(line.out);
    if (fclose(line.out) != 0 || failed)
        return trace_complain(path, "cannot write it: %s", strerror(errno));
    return whole;
}
