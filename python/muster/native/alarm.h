/* Gets a group's failure to the Python program before the program can see garbage.
 *
 * A thread that waits for a stream is outside muster, so no call can raise the failure. Each group
 * therefore has an alarm. Its failure hook, which runs before any stream is released, makes the
 * threads that use the group raise at their next step, as Ctrl-C does. A thread that has been given
 * the failure by a call is spared. A failure that nobody was given is printed at exit, and spoils
 * the exit status.
 *
 * This is C because the hook must work while another thread holds the GIL. muster.Group calls it
 * through ctypes, and the PyTorch backend directly; none of it needs the GIL. */
#ifndef MUSTER_PYTHON_ALARM_H
#define MUSTER_PYTHON_ALARM_H

#include <muster.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct muster_alarm muster_alarm;

/* Which exception a group's failures become. */
enum { MUSTER_ALARM_GROUP, MUSTER_ALARM_TORCH };

typedef struct muster_alarm_news {
    int kind;
    int status;
    char message[2048];
} muster_alarm_news;

/* Once. Both arguments are Python functions that last for ever; _alarms.py says what they do. */
void muster_alarms_start(unsigned long main_thread, void *on_main_thread, void *make_class);
int muster_alarms_is_main_thread(void);
/* Has the main thread call `on_main_thread` at its next step. */
void muster_alarms_ring(void);
/* Whether a failure is due to this thread, which then counts as given it. With `about_to_post`,
 * also one that is due to others and that nobody has been given. */
int muster_alarms_take(muster_alarm_news *news, int about_to_post, int for_all_threads);
/* As the interpreter ends: no thread may ask for the GIL any more, and the C library's exit is to
 * call muster_alarms_judge. */
void muster_alarms_stop(void);
/* Prints the failures that nobody was given, and returns the status to exit with. */
int muster_alarms_judge(int status);

/* `opener` is the thread that the program made the group on. NULL when out of memory. */
muster_alarm *muster_alarm_set(muster_group *group, int kind, unsigned long opener);
/* Once the group is closed. */
void muster_alarm_drop(muster_alarm *alarm);

/* `for_opener`: the thread works for the one that opened the group, as autograd's threads do. */
void muster_alarm_note_post(muster_alarm *alarm, int on_device, int for_opener);
/* This thread is given the group's failure, or is about to cause it. */
void muster_alarm_note_raised(muster_alarm *alarm, int for_all_threads);
/* The failure has cost work that the library had yet to be given. */
void muster_alarm_note_loss(muster_alarm *alarm);
/* The failure does not matter to the program. Unlike a raise, that says nothing of other groups. */
void muster_alarm_excuse(muster_alarm *alarm);
/* Whether the program has been given the group's failure, or one that stands for it. */
int muster_alarm_is_known(muster_alarm *alarm);
/* Once the group is closed: whether it has not, and should have been. */
int muster_alarm_is_owed(muster_alarm *alarm);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
