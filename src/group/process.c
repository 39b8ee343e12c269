#include "group/process.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static mu_list groups = {&groups, &groups}; /* by rising serial number */
static uint64_t last_serial;

static void take_lock(void) {
    pthread_mutex_lock(&lock);
}

static void drop_lock(void) {
    pthread_mutex_unlock(&lock);
}

static void forget_in_child(void) {
    mu_list_init(&groups);
    drop_lock();
}

static void guard_forks(void) {
    pthread_atfork(take_lock, drop_lock, forget_in_child);
}

void mu_process_add(muster_group *group) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    take_lock();
    group->serial = ++last_serial;
    mu_list_append(&groups, &group->in_process);
    drop_lock();
}

void mu_process_remove(muster_group *group) {
    take_lock();
    mu_list_remove(&group->in_process);
    group->in_process.next = NULL;
    drop_lock();
}

/* Enters the group that follows `previous`, which may have closed meanwhile. NULL after the last.
 */
static muster_group *enter_next(const muster_group *previous) {
    take_lock();
    const mu_list *node = previous ? previous->in_process.next : groups.next;
    if (previous && !node) {
        node = groups.next;
        while (node != &groups &&
               MU_CONTAINER(node, muster_group, in_process)->serial < previous->serial)
            node = node->next;
    }
    muster_group *next =
        node == &groups ? NULL : mu_group_enter(MU_CONTAINER(node, muster_group, in_process));
    drop_lock();
    return next;
}

void mu_process_each(bool (*visit)(muster_group *group, void *arg), void *arg) {
    for (muster_group *group = enter_next(NULL); group;) {
        muster_group *next = visit(group, arg) ? enter_next(group) : NULL;
        mu_group_leave(&group);
        group = next;
    }
}
