#include "health/plane.h"

#include "base/error.h"
#include "base/hash.h"
#include "health/state.h"
#include "store/launcher_report.h"

#include <stdlib.h>
#include <unistd.h>

/* New operations are noticed this often; posting one tells this thread nothing. */
#define TICK (50 * MU_MS)

static struct {
    mu_lock lock;
    mu_lock life_lock; /* over `plane` and its users */
    mu_plane *plane;
} process;

/* A forked child has neither the thread nor the sockets. */
static void reset(void) {
    memset(&process, 0, sizeof process);
    mu_clock_expect_reading(MU_NEVER);
    process.life_lock.level = MU_LOCK_SERVICE;
}

static void initialise(void) {
    process.life_lock.level = MU_LOCK_SERVICE;
    pthread_atfork(NULL, NULL, reset);
}

void mu_plane_lock(void) {
    mu_lock_take(&process.lock);
}

void mu_plane_unlock(void) {
    mu_lock_drop(&process.lock);
}

void mu_plane_read_clock(mu_plane *plane) {
    int64_t now = mu_now();
    plane->node.clock.skipped_ns = mu_clock_skipped() - plane->skipped_before_ns;
    mu_run_clock_advance(&plane->node.clock, now);
}

/* Returns when the next step is due. */
static int64_t step(mu_plane *plane) {
    int64_t due = 0;
    for (bool again = true; again;) {
        due = mu_node_step(&plane->node);
        again = plane->sockets.shortage != 0;
        if (again)
            mu_node_report_shortage(&plane->node, strerror(plane->sockets.shortage));
        plane->sockets.shortage = 0;
        MU_LIST_EACH(item, &plane->node.groups) {
            again |= mu_bridge_take_news(mu_health_at(item));
        }
    }
    return due;
}

void mu_plane_step(mu_plane *plane) {
    mu_run_clock *clock = &plane->node.clock;
    int64_t due = step(plane);
    if (due < clock->planned_ns) {
        clock->planned_ns = due;
        mu_sockets_wake(&plane->sockets);
    }
}

static void tick(mu_plane *plane) {
    plane->tick_ns = plane->node.clock.system_ns + TICK;
    mu_clock_expect_reading(plane->tick_ns);
    MU_LIST_EACH(item, &plane->node.groups) {
        mu_control_at(item)->news |= MU_NEWS_REVIEW_DUE;
    }
}

static void *run(void *arg) {
    mu_plane *plane = arg;
    struct epoll_event events[MU_EVENTS_PER_WAIT];
    mu_lock_limit_thread(MU_LOCK_INNER);
    mu_plane_lock();
    for (int64_t due = 0; !plane->stopping;) {
        /* What a rank said before it died comes first, so deaths wait until the links are read. */
        size_t deaths = plane->deaths.length;
        mu_plane_unlock();
        int count = mu_sockets_wait(&plane->sockets, events, deaths > 0 ? 0 : due);
        mu_plane_lock();
        mu_plane_read_clock(plane);
        mu_sockets_handle(&plane->sockets, events, count);
        if (deaths > 0 && count < MU_EVENTS_PER_WAIT)
            mu_bridge_take_deaths(plane, deaths);
        bool has_ticked = plane->node.clock.system_ns >= plane->tick_ns;
        if (has_ticked)
            tick(plane);
        mu_inspection_admit(plane, events, count, has_ticked);
        due = step(plane);
        mu_inspection_reply(plane);
        due = plane->node.clock.planned_ns = MU_MIN(due, plane->tick_ns);
    }
    mu_clock_expect_reading(MU_NEVER);
    mu_plane_unlock();
    return NULL;
}

static void destroy(mu_plane *plane) {
    mu_inspection_close(&plane->inspection);
    mu_sockets_close(&plane->sockets);
    mu_buffer_free(&plane->deaths);
    free(plane);
}

static muster_status start(mu_plane *plane) {
    mu_node *node = &plane->node;
    plane->inspection = MU_NO_INSPECTION;
    plane->skipped_before_ns = mu_clock_skipped();
    node->pid = getpid();
    node->on_put_out = mu_launcher_report_lost;
    mu_node_init(node);
    MU_TRY(mu_sockets_open(&plane->sockets, node));
    MU_TRY(mu_random_bytes(&node->process, sizeof node->process));
    MU_TRY(mu_random_bytes(node->secret, sizeof node->secret));
    mu_inspection_open(plane);
    return mu_thread_start(&plane->thread, "muster-control", run, plane);
}

muster_status mu_plane_enter(mu_plane **plane) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    muster_status status = MUSTER_OK;
    pthread_once(&once, initialise);
    mu_lock_take(&process.life_lock);
    if (!process.plane) {
        mu_plane *made = calloc(1, sizeof *made);
        status = made ? start(made) : mu_out_of_memory();
        if (status == MUSTER_OK)
            process.plane = made;
        else if (made)
            destroy(made);
    }
    *plane = process.plane;
    if (*plane)
        (*plane)->users++;
    mu_lock_drop(&process.life_lock);
    return status;
}

void mu_plane_leave(mu_plane *plane) {
    mu_lock_take(&process.life_lock);
    bool is_last = --plane->users == 0;
    if (is_last)
        process.plane = NULL;
    mu_lock_drop(&process.life_lock);
    if (!is_last)
        return;
    mu_plane_lock();
    plane->stopping = true;
    mu_sockets_wake(&plane->sockets);
    mu_plane_unlock();
    mu_thread_join(&plane->thread);
    destroy(plane);
}
