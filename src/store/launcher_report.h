/* Tells `muster run` of a process that was put out of a group and may still exist. Only the
 * launcher can kill and replace it. */
#ifndef MU_STORE_LAUNCHER_REPORT_H
#define MU_STORE_LAUNCHER_REPORT_H

/* Never blocks. Does nothing under another launcher, or if `pid` is 0. */
void mu_launcher_report_lost(const char *host, int pid);

#endif
