#include "base/log.h"

#include "base/error.h"
#include "base/stderr_queue.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

static _Atomic muster_log_level threshold = MUSTER_LOG_WARN;
static pthread_mutex_t sink_lock = PTHREAD_MUTEX_INITIALIZER;
static void (*sink)(muster_log_level, const char *, void *);
static void *sink_arg;

static void lock_sink(void) {
    pthread_mutex_lock(&sink_lock);
}

static void unlock_sink(void) {
    pthread_mutex_unlock(&sink_lock);
}

static void guard_forks(void) {
    pthread_atfork(lock_sink, unlock_sink, unlock_sink);
}

void mu_log_set_level(muster_log_level level) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    threshold = level;
}

void muster_set_log(void (*log)(muster_log_level, const char *, void *), void *arg) {
    lock_sink();
    sink = log;
    sink_arg = arg;
    unlock_sink();
}

void mu_log(muster_log_level level, const char *format, ...) {
    static const char *const labels[] = {"", "warning", "info", "debug"};
    if (level > threshold)
        return;
    char line[MU_ERROR_CAPACITY];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    lock_sink();
    if (sink)
        sink(level, line, sink_arg);
    else
        mu_stderr_queue_add(labels[level], line);
    unlock_sink();
}

void mu_log_flush(void) {
    mu_stderr_queue_flush();
}
