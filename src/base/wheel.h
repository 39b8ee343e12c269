/* Libraries that pip has installed beside muster's own Python package. */
#ifndef MU_BASE_WHEEL_H
#define MU_BASE_WHEEL_H

#include "base/settings.h"

#include <stdbool.h>

/* `relative` starts in site-packages, as "libucx/lib/libucp.so.0" does. False if there is no such
 * file, or this copy of muster is not part of a Python package. */
bool mu_wheel_find(const char *relative, char path[MU_PATH_CAPACITY]);

#endif
