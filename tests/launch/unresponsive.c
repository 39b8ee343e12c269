/* A job whose last rank stops taking part. The first argument says how:
 *   freezes   it stops itself
 *   hides     the same, after its main thread has ended, so that /proc does not show it as
 *             stopped; nor does it show a process in a frozen cgroup
 *   hangs     it sleeps for ever, and still sends heartbeats
 *   strays    it ignores the shrink of a second group, and works on in the first
 * The second says what the others do then: "leave", "shrink", or "grow" after shrinking. */
#include <muster.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A shrink waits for most of this for a rank that is alive. */
enum { SHORT_DEADLINE_MS = 5000 };

static void must(muster_status status) {
    if (status == MUSTER_OK)
        return;
    fprintf(stderr, "%s: %s\n", muster_status_name(status), muster_last_error());
    _exit(EXIT_FAILURE);
}

static bool is(const char *word, const char *wanted) {
    return word && strcmp(word, wanted) == 0;
}

static muster_group *open_group(const char *name, int64_t timeout_ms) {
    muster_group *group = NULL;
    must(muster_group_open(MUSTER_OPTIONS(.name = name, .timeout_ms = timeout_ms), &group));
    must(muster_barrier(group, NULL));
    return group;
}

static int finish(muster_group *group) {
    must(muster_barrier(group, NULL));
    printf("finished in a group of %d\n", muster_group_size(group));
    must(muster_group_close(group));
    return EXIT_SUCCESS;
}

static muster_group *shrink(muster_group *group) {
    muster_group *survivors = NULL;
    must(muster_group_shrink(group, muster_group_size(group) - 1, &survivors));
    muster_group_close(group);
    return survivors;
}

static int stray(muster_group *world, bool is_last) {
    muster_group *second = open_group("second", SHORT_DEADLINE_MS);
    if (!is_last) {
        finish(shrink(second));
        sleep(1); /* time for a launcher to kill the wrong rank */
        return finish(world);
    }
    finish(world);
    muster_group_close(second);
    return EXIT_SUCCESS;
}

static void *stop_soon(void *unused) {
    usleep(100000);
    raise(SIGSTOP);
    return unused;
}

static _Noreturn void hide(void) {
    pthread_t other;
    if (pthread_create(&other, NULL, stop_soon, NULL))
        _exit(EXIT_FAILURE);
    pthread_exit(NULL);
}

int main(int argc, char **argv) {
    muster_group *next = NULL;
    if (argc < 3)
        return EXIT_FAILURE;
    if (!is(getenv("MUSTER_RESTART_COUNT"), "0")) {
        must(muster_group_join(NULL, &next));
        return finish(next);
    }
    /* A group with the default deadline waits for slow starters, so that the next need not. */
    must(muster_group_close(open_group("start", 0)));
    muster_group *group = open_group(NULL, is(argv[1], "hangs") ? SHORT_DEADLINE_MS : 0);
    int size = muster_group_size(group);
    bool is_last = muster_group_rank(group) == size - 1;
    if (is(argv[1], "strays"))
        return stray(group, is_last);
    if (is_last && is(argv[1], "hides"))
        hide();
    while (is_last && is(argv[1], "hangs"))
        pause();
    if (is_last) {
        dprintf(STDOUT_FILENO, "process %d freezes\n", getpid());
        raise(SIGSTOP);
    }
    if (!is(argv[1], "hangs") && muster_barrier(group, NULL) == MUSTER_OK)
        return finish(group);
    if (is(argv[2], "leave")) {
        muster_group_close(group);
        return EXIT_SUCCESS;
    }
    group = shrink(group);
    if (is(argv[2], "shrink"))
        return finish(group);
    must(muster_group_grow(group, size, &next));
    must(muster_group_close(group));
    return finish(next);
}
