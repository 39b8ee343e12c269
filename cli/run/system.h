/* Small services that the parts of `muster run` share. */
#ifndef CLI_RUN_SYSTEM_H
#define CLI_RUN_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* A shell's exit status for death by signal N is this plus N. */
enum { RUN_SIGNAL_STATUS = 128 };

int64_t run_now_ms(void);
void run_sleep_ms(int ms);
/* One line on stderr, with control characters escaped. Gives false, for a caller that has failed.
 */
bool run_say(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* The start of a small file as a string, empty if it cannot be read. */
void run_read_file(const char *path, char *text, size_t capacity);
/* Kills and reaps the children of a subreaper, and the orphans that this hands it, until none is
 * left outside `spared_session` (-1: none). */
void run_kill_descendants(pid_t spared_session);

#endif
