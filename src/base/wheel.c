#include "base/wheel.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static bool exists_near(const char *library, const char *way_up, const char *relative, char *path) {
    const char *slash = strrchr(library, '/');
    return slash &&
           snprintf(path, MU_PATH_CAPACITY, "%.*s/%s/%s", (int)(slash - library), library, way_up,
                    relative) < MU_PATH_CAPACITY &&
           access(path, R_OK) == 0;
}

/* The library lies in site-packages/muster/lib. Only a folder that Python takes code from anyway is
 * searched, and not whatever is two levels above another installation. */
bool mu_wheel_find(const char *relative, char path[MU_PATH_CAPACITY]) {
    static const char anchor = 0;
    Dl_info self;
    return dladdr(&anchor, &self) && exists_near(self.dli_fname, "..", "__init__.py", path) &&
           exists_near(self.dli_fname, "../..", relative, path);
}
