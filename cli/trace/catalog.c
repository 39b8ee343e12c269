#include "trace/catalog.h"

#include <errno.h>
#include <fnmatch.h>
#include <fts.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static void note_position(const dump_file *dump, catalog_entry *entry) {
    dump_operation operation = {0};
    while (dump_next_operation(dump, &operation)) {
        memcpy(entry->position, operation.name, sizeof entry->position);
        memcpy(entry->state, operation.state, sizeof entry->state);
        if (strcmp(operation.state, "done") != 0)
            return;
    }
}

static bool make_room(catalog *found) {
    if (found->count < found->capacity)
        return true;
    size_t capacity = found->capacity ? 2 * found->capacity : 16;
    catalog_entry *entries = realloc(found->entries, capacity * sizeof *entries);
    if (entries) {
        found->entries = entries;
        found->capacity = capacity;
    }
    return entries;
}

static bool add_file(catalog *found, const char *path) {
    dump_file dump;
    if (found->count == CATALOG_MOST_DUMPS)
        return trace_complain(path, "at most %d dumps can be merged", CATALOG_MOST_DUMPS);
    if (!dump_open(path, &dump))
        return false;
    char *copy = make_room(found) ? strdup(path) : NULL;
    if (copy) {
        found->entries[found->count] = (catalog_entry){.path = copy, .header = dump.header};
        note_position(&dump, &found->entries[found->count++]);
    }
    dump_close(&dump);
    return copy || trace_complain(path, "out of memory");
}

static bool visit(catalog *found, FTS *walk, FTSENT *item) {
    bool was_named = item->fts_level == FTS_ROOTLEVEL;
    switch (item->fts_info) {
    case FTS_DNR:
    case FTS_ERR:
    case FTS_NS:
        return trace_complain(item->fts_path, "%s", strerror(item->fts_errno));
    case FTS_D:
        if (item->fts_level > CATALOG_DEEPEST_FOLDER)
            fts_set(walk, item, FTS_SKIP);
        return true;
    case FTS_DP:
        return true;
    default:
        if (!was_named && fnmatch("rank_[0-9]*.json", item->fts_name, 0) != 0)
            return true;
        /* Each file is read twice, which a pipe would not survive. */
        if (item->fts_info != FTS_F)
            return trace_complain(item->fts_path, "not a regular file");
        return add_file(found, item->fts_path);
    }
}

void catalog_add(catalog *found, const char *path) {
    FTS *walk = fts_open((char *[]){(char *)path, NULL}, FTS_LOGICAL, NULL);
    if (!walk) {
        found->incomplete = !trace_complain(path, "%s", strerror(errno));
        return;
    }
    size_t before = found->count;
    bool whole = true;
    for (FTSENT *item; (item = fts_read(walk));)
        whole &= visit(found, walk, item);
    fts_close(walk);
    if (whole && found->count == before)
        whole = trace_complain(
            path,
            "it holds no file called rank_N.json; a job writes them where MUSTER_TRACE_DIR says");
    found->incomplete |= !whole;
}

static int compare_numbers(int64_t a, int64_t b) {
    return (a > b) - (a < b);
}

static int compare_groups(const dump_header *a, const dump_header *b) {
    int order = compare_numbers(b->world_size, a->world_size);
    order = order ? order : strcmp(a->group, b->group);
    return order ? order : strcmp(a->group_id, b->group_id);
}

static int compare_entries(const void *left, const void *right) {
    const dump_header *a = &((const catalog_entry *)left)->header;
    const dump_header *b = &((const catalog_entry *)right)->header;
    int order = compare_groups(a, b);
    order = order ? order : compare_numbers(a->rank, b->rank);
    return order ? order : compare_numbers(b->dumped_ns, a->dumped_ns);
}

bool catalog_same_group(const catalog_entry *a, const catalog_entry *b) {
    return compare_groups(&a->header, &b->header) == 0;
}

void catalog_sort(catalog *found) {
    if (found->count == 0)
        return;
    qsort(found->entries, found->count, sizeof *found->entries, compare_entries);
    size_t kept = 1;
    for (size_t i = 1; i < found->count; i++) {
        const catalog_entry *last = &found->entries[kept - 1], *next = &found->entries[i];
        if (catalog_same_group(last, next) && last->header.rank == next->header.rank)
            free(next->path);
        else
            found->entries[kept++] = *next;
    }
    found->count = kept;
}

void catalog_free(catalog *found) {
    for (size_t i = 0; i < found->count; i++)
        free(found->entries[i].path);
    free(found->entries);
}
