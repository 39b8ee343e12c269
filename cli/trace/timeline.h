/* All the dumps as one trace: a process for each that there was, with tracks for each of its
 * groups. */
#ifndef CLI_TRACE_TIMELINE_H
#define CLI_TRACE_TIMELINE_H

#include "trace/catalog.h"

/* The catalog is sorted and not empty. On failure it says why on stderr. */
bool timeline_write(const catalog *found, const char *path);

#endif
