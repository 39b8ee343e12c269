#include "host/heap/views.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/log.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define TIME_TO_HAND_OUT (2 * MU_SECOND)
/* A quarter of what a process has on x86-64. */
#define MOST_MAPPED ((size_t)1 << 45)

/* All the groups of the process share one view of a heap, and so its page tables. */
struct mu_view {
    mu_list link;
    mu_invitation invitation;
    const char *base;
    size_t bytes;
    int users;
};

static struct state {
    mu_lock lock;
    mu_list views;
    size_t bytes;
} state;

/* A forked child has none of the mappings. */
static void reset(void) {
    state = (struct state){.lock.level = MU_LOCK_INNER};
    mu_list_init(&state.views);
}

static void initialise(void) {
    reset();
    pthread_atfork(NULL, NULL, reset);
}

/* ---- The process's views ---- */

static mu_view *use_known(const mu_invitation *invitation) {
    mu_view *found = NULL;
    mu_lock_take(&state.lock);
    MU_LIST_EACH(node, &state.views) {
        mu_view *view = MU_CONTAINER(node, mu_view, link);
        found = memcmp(&view->invitation, invitation, sizeof *invitation) ? found : view;
    }
    if (found)
        found->users++;
    mu_lock_drop(&state.lock);
    return found;
}

static void release(mu_view *view) {
    mu_lock_take(&state.lock);
    bool is_last = --view->users == 0;
    if (is_last) {
        mu_list_remove(&view->link);
        state.bytes -= view->bytes;
    }
    mu_lock_drop(&state.lock);
    if (is_last) {
        munmap((void *)view->base, view->bytes);
        free(view);
    }
}

static mu_view *map(const mu_invitation *invitation, int memory) {
    struct stat facts;
    mu_view *view = fstat(memory, &facts) == 0 ? malloc(sizeof *view) : NULL;
    size_t bytes = view ? (size_t)facts.st_size : 0;
    void *base = mmap(NULL, bytes, PROT_READ, MAP_SHARED | MAP_NORESERVE, memory, 0);
    if (!view || base == MAP_FAILED) {
        free(view);
        return NULL;
    }
    madvise(base, bytes, MADV_DONTFORK);
    madvise(base, bytes, MADV_DONTDUMP);
    *view = (mu_view){.invitation = *invitation, .base = base, .bytes = bytes, .users = 1};
    mu_lock_take(&state.lock);
    mu_list_append(&state.views, &view->link);
    state.bytes += bytes;
    bool fits = state.bytes <= MOST_MAPPED;
    mu_lock_drop(&state.lock);
    if (!fits)
        release(view);
    return fits ? view : NULL;
}

static mu_view *use(const mu_invitation *invitation) {
    mu_view *view = use_known(invitation);
    int memory = view ? -1 : mu_handout_ask(invitation, mu_now() + TIME_TO_HAND_OUT, -1);
    if (memory >= 0)
        view = map(invitation, memory);
    mu_fd_close(&memory);
    return view;
}

/* ---- A group's job ---- */

static void invite(mu_views *views) {
    const mu_segment *segment = views->segment;
    mu_area_head *own = mu_segment_head(segment, segment->index);
    views->shares = mu_heap_begin_sharing(&own->heap_invitation) == MUSTER_OK;
    if (!views->shares)
        return;
    own->has_heap = true;
    ++*mu_segment_invitations(segment);
}

static void run(void *arg) {
    mu_views *views = arg;
    const mu_segment *segment = views->segment;
    if (views->wants_to_share && !views->shares)
        invite(views);
    for (int index = 0; index < segment->count && !mu_ledger_failure(views->ledger); index++) {
        mu_area_head *head = mu_segment_head(segment, index);
        if (index == segment->index || views->mapped[index] || !head->has_heap)
            continue;
        views->mapped[index] = use(&head->heap_invitation);
        if (views->mapped[index])
            head->heap_readers++;
        else
            mu_log(MUSTER_LOG_INFO, "rank %d cannot map the heap of rank %d, and stages its data",
                   mu_ledger_own_job_rank(views->ledger),
                   mu_ledger_job_rank(views->ledger, segment->ranks[index]));
    }
}

/* On AMD's processors a core that reads a changed line takes it away from the writer. The owner's
 * next write then has to fetch every line back, which costs more than staging, and four times as
 * much between chiplets. A buffer that outgrows the caches has left them by then. */
static size_t choose_smallest_lent(const mu_settings *settings) {
#if defined(__x86_64__)
    if (settings->read_in_place == MU_READ_IN_PLACE_AUTO && __builtin_cpu_is("amd"))
        return 32 * MU_MIB;
#endif
    (void)settings;
    return 1;
}

muster_status mu_views_init(mu_views *views, const mu_segment *segment, mu_ledger *ledger) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, initialise);
    views->segment = segment;
    views->ledger = ledger;
    views->smallest_lent = choose_smallest_lent(&ledger->settings);
    views->job = mu_ledger_job(ledger, MU_THREAD_WORKER, run, views);
    views->mapped = calloc(segment->count, sizeof *views->mapped);
    return views->mapped ? MUSTER_OK : mu_out_of_memory();
}

void mu_views_free(mu_views *views) {
    for (int index = 0; views->mapped && index < views->segment->count; index++) {
        if (views->mapped[index])
            release(views->mapped[index]);
    }
    if (views->shares)
        mu_heap_end_sharing();
    free((void *)views->mapped);
    views->mapped = NULL;
    views->shares = false;
}

void mu_views_close(mu_views *views, int64_t deadline) {
    if (mu_job_wait(&views->job, deadline))
        mu_views_free(views);
}

void mu_views_update(mu_views *views) {
    views->invitations_seen = *mu_segment_invitations(views->segment);
    if (views->segment->count > 1)
        mu_job_schedule(&views->job);
}

const char *mu_views_find(const mu_views *views, int index, uint64_t offset, size_t bytes) {
    const mu_view *view = views->mapped[index];
    bool is_own = index == views->segment->index;
    size_t size = is_own ? mu_heap.bytes : view ? view->bytes : 0;
    if (size == 0 || bytes > size || offset > size - bytes)
        return NULL;
    return (is_own ? mu_heap.base : view->base) + offset;
}
