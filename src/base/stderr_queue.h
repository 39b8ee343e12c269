/* The log's way to stderr. A write to stderr blocks for as long as its reader likes, so only a
 * thread with no other job makes one. Lines that find the queue full are counted and dropped. */
#ifndef MU_BASE_STDERR_QUEUE_H
#define MU_BASE_STDERR_QUEUE_H

/* Queues "muster LABEL: TEXT". The text is shorter than MU_ERROR_CAPACITY. */
void mu_stderr_queue_add(const char *label, const char *text);
/* See mu_log_flush. It also runs at exit. */
void mu_stderr_queue_flush(void);

#endif
