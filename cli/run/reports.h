/* Where the ranks report a process that a group has put out although it may still exist. The
 * library connects to the abstract socket that MUSTER_LAUNCHER_SOCKET names, and writes
 * "PID HOST". */
#ifndef CLI_RUN_REPORTS_H
#define CLI_RUN_REPORTS_H

#include <stdbool.h>
#include <sys/types.h>

typedef struct run_report {
    char text[128];
} run_report;

typedef struct run_reports {
    int listener;
    char socket_name[48];
} run_reports;

bool run_reports_open(run_reports *reports);
/* Gives false once no report is waiting. */
bool run_reports_take(const run_reports *reports, run_report *report);
/* The process that a report names, or 0 if it is on another host. */
pid_t run_report_local_pid(const run_report *report);

#endif
