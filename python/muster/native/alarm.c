#include "alarm.h"

#include "abi.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define SECOND INT64_C(1000000000)
#define FOR_EVER INT64_MAX
/* One death breaks many groups within moments. So an exception stands for the failures of this
 * span too, in the groups that the program has not used since. */
#define SAME_INCIDENT (2 * SECOND)
/* A thread that asks for the GIL interrupts its holder well within this. */
#define TIME_FOR_GIL (SECOND / 10)

typedef struct user {
    pthread_t thread;
    int64_t told_until;
    bool posts; /* device work; the opener may not */
    bool is_due;
    bool is_sent; /* Python holds an exception for it */
} user;

struct muster_alarm {
    muster_alarm *next;
    muster_alarm_news news; /* its status is MUSTER_OK until the hook has run */
    _Atomic int64_t told_until;
    bool spoils_streams;
    bool has_loss;
    bool is_owed; /* to the program as a whole */
    bool is_dropped;
    int user_count;
    user *users; /* the opener first */
};

/* It guards everything here. Nobody asks for the GIL while holding it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static muster_alarm *alarms;
static pthread_t main_thread;
static void *on_main_thread;
static void *make_class;
static _Atomic bool has_spoilt; /* any alarm, ever: until then, posting need look at none */
static _Atomic bool is_ringing;
static _Atomic bool is_stopped;
static _Atomic int couriers_waiting;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static void take_lock(void) {
    pthread_mutex_lock(&lock);
}

static void drop_lock(void) {
    pthread_mutex_unlock(&lock);
}

/* ---- Users ---- */

static user *find_user(const muster_alarm *alarm, pthread_t thread) {
    for (user *next = alarm->users; next < alarm->users + alarm->user_count; next++) {
        if (next->thread == thread)
            return next;
    }
    return NULL;
}

/* Out of memory, the opener stands in. */
static user *find_or_add_user(muster_alarm *alarm, pthread_t thread) {
    user *found = find_user(alarm, thread);
    user *users = found ? NULL : realloc(alarm->users, (alarm->user_count + 1) * sizeof *users);
    if (!users)
        return found ? found : alarm->users;
    alarm->users = users;
    users[alarm->user_count] = (user){.thread = thread};
    return &users[alarm->user_count++];
}

/* Returns whether Python may still hold an exception for this thread. */
static bool tell(muster_alarm *alarm, int64_t until, bool all_threads) {
    bool was_sent = false;
    until = alarm->news.status == MUSTER_OK ? until : FOR_EVER;
    alarm->is_owed = false;
    if (alarm->told_until < until)
        alarm->told_until = until;
    for (user *next = alarm->users; next < alarm->users + alarm->user_count; next++) {
        bool is_self = next->thread == pthread_self();
        if (!is_self && !all_threads && next->posts)
            continue;
        next->told_until = next->told_until < until ? until : next->told_until;
        next->is_due = false;
        was_sent |= is_self && next->is_sent;
        next->is_sent &= !is_self;
    }
    return was_sent;
}

static bool tell_of(muster_alarm *raised, bool all_threads) {
    bool was_sent = false;
    int64_t until = now() + SAME_INCIDENT;
    for (muster_alarm *alarm = alarms; alarm; alarm = alarm->next)
        was_sent |= tell(alarm, alarm == raised ? FOR_EVER : until, all_threads);
    return was_sent;
}

static void withdraw_exception(void) {
    int gil = PyGILState_Ensure();
    PyThreadState_SetAsyncExc(pthread_self(), NULL);
    PyGILState_Release(gil);
}

void muster_alarm_note_raised(muster_alarm *alarm, int for_all_threads) {
    take_lock();
    bool was_sent = tell_of(alarm, for_all_threads);
    drop_lock();
    if (was_sent && !is_stopped)
        withdraw_exception();
}

void muster_alarm_note_loss(muster_alarm *alarm) {
    take_lock();
    alarm->has_loss = true;
    alarm->is_owed |= alarm->news.status != MUSTER_OK && alarm->told_until != FOR_EVER;
    drop_lock();
}

void muster_alarm_excuse(muster_alarm *alarm) {
    take_lock();
    tell(alarm, FOR_EVER, true);
    drop_lock();
}

int muster_alarm_is_known(muster_alarm *alarm) {
    return alarm->told_until > now();
}

int muster_alarm_is_owed(muster_alarm *alarm) {
    take_lock();
    bool is_owed = alarm->is_owed;
    drop_lock();
    return is_owed;
}

void muster_alarm_note_post(muster_alarm *alarm, int on_device, int for_opener) {
    int64_t until = alarm->told_until;
    if (until != 0 && until != FOR_EVER)
        atomic_compare_exchange_strong(&alarm->told_until, &until, 0);
    if (!on_device)
        return;
    take_lock();
    user *poster = for_opener ? alarm->users : find_or_add_user(alarm, pthread_self());
    poster->posts = true;
    poster->told_until = poster->told_until == FOR_EVER ? FOR_EVER : 0;
    drop_lock();
}

static bool concerns_this_thread(const muster_alarm *alarm, bool about_to_post) {
    const user *self = find_user(alarm, pthread_self());
    return (self && self->is_due) || (about_to_post && alarm->spoils_streams && alarm->is_owed);
}

int muster_alarms_take(muster_alarm_news *news, int about_to_post, int for_all_threads) {
    if (!has_spoilt)
        return false;
    take_lock();
    muster_alarm *alarm = alarms;
    while (alarm && !concerns_this_thread(alarm, about_to_post))
        alarm = alarm->next;
    bool was_sent = alarm && tell_of(alarm, for_all_threads);
    if (alarm)
        *news = alarm->news;
    drop_lock();
    if (was_sent && !is_stopped)
        withdraw_exception();
    return alarm != NULL;
}

/* ---- Interrupting threads ---- */

static int call_on_main_thread(void *unused) {
    (void)unused;
    is_ringing = false;
    void *wants_another = PyObject_CallFunction(on_main_thread, NULL);
    if (!wants_another)
        return -1;
    if (PyObject_IsTrue(wants_another))
        muster_alarms_ring();
    Py_DecRef(wants_another);
    return 0;
}

int muster_alarms_is_main_thread(void) {
    return pthread_self() == main_thread;
}

void muster_alarms_ring(void) {
    if (!is_stopped && !atomic_exchange(&is_ringing, true) &&
        Py_AddPendingCall(call_on_main_thread, NULL) != 0)
        is_ringing = false;
}

/* With the lock. Another thread than the main one that has a failure due, and its alarm. */
static user *find_due_worker(muster_alarm **found) {
    for (muster_alarm *alarm = alarms; alarm; alarm = alarm->next) {
        for (user *next = alarm->users; next < alarm->users + alarm->user_count; next++) {
            *found = alarm;
            if (next->is_due && next->thread != main_thread)
                return next;
        }
    }
    return NULL;
}

/* With the lock and the GIL. If the thread has ended, the main one gets the failure. */
static void send_to_worker(muster_alarm *alarm, user *worker, void *exception_class) {
    pthread_t thread = worker->thread;
    worker->is_due = false;
    if (!exception_class || PyThreadState_SetAsyncExc(thread, exception_class) == 0) {
        user *heir = find_or_add_user(alarm, main_thread);
        heir->is_due = heir->thread == main_thread && (heir->is_due || alarm->is_owed);
        muster_alarms_ring();
        return;
    }
    int64_t until = now() + SAME_INCIDENT;
    for (muster_alarm *other = alarms; other; other = other->next) {
        user *same = find_user(other, thread);
        if (same && same->told_until < until)
            *same = (user){thread, until, same->posts, .is_sent = true};
    }
    alarm->is_owed = false;
}

static bool interrupt_one_worker(void) {
    muster_alarm *alarm = NULL;
    take_lock();
    bool any = find_due_worker(&alarm);
    muster_alarm_news news = any ? alarm->news : (muster_alarm_news){0};
    drop_lock();
    if (!any)
        return false;
    void *exception_class =
        PyObject_CallFunction(make_class, "iiy", news.kind, news.status, news.message);
    PyErr_Clear();
    /* Python may have let other threads run meanwhile. */
    take_lock();
    user *worker = find_due_worker(&alarm);
    if (worker)
        send_to_worker(alarm, worker, exception_class);
    drop_lock();
    Py_DecRef(exception_class);
    return true;
}

/* Only the main thread runs pending calls, and interrupting any other takes the GIL. Asking for it
 * also makes a main thread that holds it look at its pending calls, which CPython before 3.13 would
 * not do by itself. */
static void *run_courier(void *unused) {
    int gil = PyGILState_Ensure();
    while (interrupt_one_worker())
        continue;
    PyGILState_Release(gil);
    couriers_waiting--;
    return unused;
}

/* The GIL's holder may be waiting for the stream that the hook holds up, so the wait is short. */
static void send_courier(void) {
    pthread_t courier;
    couriers_waiting++;
    if (pthread_create(&courier, NULL, run_courier, NULL) != 0) {
        couriers_waiting--;
        return;
    }
    pthread_detach(courier);
    for (int64_t end = now() + TIME_FOR_GIL; couriers_waiting > 0 && now() < end;)
        nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
}

static void on_failure(const muster_failure *failure, void *arg) {
    muster_alarm *alarm = arg;
    bool is_any_due = false;
    int64_t time = now();
    take_lock();
    alarm->news.status = failure->status;
    snprintf(alarm->news.message, sizeof alarm->news.message, "%s", failure->message);
    alarm->spoils_streams = failure->spoils_streams;
    has_spoilt |= alarm->spoils_streams;
    /* A call that differed may have been over on this rank. Else an idle group has lost nothing. */
    bool matters = failure->left_unfinished || alarm->has_loss || failure->spoils_streams ||
                   failure->status == MUSTER_ERR_MISMATCH;
    alarm->is_owed = matters && alarm->told_until < time;
    alarm->told_until = alarm->told_until < time ? 0 : FOR_EVER;
    for (user *next = alarm->users; next < alarm->users + alarm->user_count; next++) {
        next->is_due = alarm->spoils_streams && next->told_until < time;
        is_any_due |= next->is_due;
    }
    drop_lock();
    if (is_any_due && !is_stopped) {
        muster_alarms_ring();
        send_courier();
    }
}

/* ---- The life of an alarm, and of the process ---- */

muster_alarm *muster_alarm_set(muster_group *group, int kind, unsigned long opener) {
    muster_alarm *alarm = calloc(1, sizeof *alarm);
    user *users = calloc(1, sizeof *users);
    if (!alarm || !users) {
        free(alarm);
        free(users);
        return NULL;
    }
    users->thread = opener;
    take_lock();
    *alarm = (muster_alarm){.next = alarms, .news.kind = kind, .user_count = 1, .users = users};
    alarms = alarm;
    drop_lock();
    muster_group_on_failure(group, on_failure, alarm);
    return alarm;
}

static bool has_business(const muster_alarm *alarm) {
    bool is_due = false;
    for (int i = 0; i < alarm->user_count; i++)
        is_due |= alarm->users[i].is_due;
    return !alarm->is_dropped || alarm->is_owed || is_due;
}

void muster_alarm_drop(muster_alarm *alarm) {
    take_lock();
    alarm->is_dropped = true;
    for (muster_alarm **link = &alarms; *link;) {
        muster_alarm *next = *link;
        if (has_business(next)) {
            link = &next->next;
            continue;
        }
        *link = next->next;
        free(next->users);
        free(next);
    }
    drop_lock();
}

/* The parent's groups are not the child's. */
static void restart_in_child(void) {
    alarms = NULL;
    main_thread = pthread_self();
    couriers_waiting = 0;
    drop_lock();
}

void muster_alarms_start(unsigned long main_id, void *on_main, void *class_maker) {
    main_thread = main_id;
    on_main_thread = on_main;
    make_class = class_maker;
    pthread_atfork(take_lock, drop_lock, restart_in_child);
}

int muster_alarms_judge(int status) {
    take_lock();
    for (muster_alarm *alarm = alarms; alarm; alarm = alarm->next) {
        if (!alarm->is_owed)
            continue;
        fprintf(stderr, "muster: this failure was never raised: %s\n", alarm->news.message);
        alarm->is_owed = false;
        status = (status & 0xff) == 0 ? EXIT_FAILURE : status;
    }
    drop_lock();
    return status;
}

/* glibc lets a handler call exit again: the other handlers still run, and the last status holds. */
static void judge_at_exit(int status, void *unused) {
    (void)unused;
    int judged = muster_alarms_judge(status);
    if (judged != status)
        exit(judged);
}

void muster_alarms_stop(void) {
    is_stopped = true;
    on_exit(judge_at_exit, NULL);
}
