/* Small services that the parts of `muster run` share. */
#ifndef CLI_RUN_SYSTEM_H
#define CLI_RUN_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* A shell's exit status for death by signal N is this plus N. */
enum { RUN_SIGNAL_STATUS = 128 };

typedef struct run_process {
    char state; /* as ps shows it; 0 if there is no such process */
    pid_t parent;
} run_process;

int64_t run_now_ms(void);
void run_sleep_ms(int ms);
/* One line on stderr, with control characters escaped. Gives false, for a caller that has failed.
 */
bool run_say(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* The start of a small file as a string, empty if it cannot be read. */
void run_read_file(const char *path, char *text, size_t capacity);
/* One of the library's settings. The library itself refuses a bad value. */
int64_t run_setting_ms(const char *variable, int64_t fallback);
/* Differs from job to job. */
uint64_t run_unique_number(void);
/* `host` is a name as the library reports it. */
bool run_is_this_host(const char *host);
run_process run_read_process(pid_t pid);
/* Kills and reaps the children of a subreaper, and the orphans that this hands it, until none is
 * left outside `spared_session` (-1: none). */
void run_kill_descendants(pid_t spared_session);

#endif
