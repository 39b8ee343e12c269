/* The library as pip installs it, on a machine whose only UCX is pip's. */
#include "network/namespaces.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

TEST(ucx_is_found_beside_the_python_package_and_nowhere_else) {
    if (access(SYSTEM_UCX, R_OK) != 0)
        test_skip("UCX is not installed");
    namespaces_own_mounts();
    unsetenv("MUSTER_UCX_LIBRARY");
    CHECK(chdir(test_folder()) == 0);
    CHECK_EQ(system("mkdir -p muster/lib libucx/lib && cp '" SYSTEM_UCX "' libucx/lib && "
                    "cp '" SHARED_MUSTER "' muster/lib/libmuster.so && touch empty"),
             0);
    CHECK(mount("empty", SYSTEM_UCX, NULL, MS_BIND, NULL) == 0);

    char text[256];
    muster_status (*probe)(const char *, char *, size_t);
    void *library = dlopen("muster/lib/libmuster.so", RTLD_NOW);
    CHECK(library);
    memcpy(&probe, &(void *){dlsym(library, "muster_probe")}, sizeof probe);
    CHECK_STATUS(probe("ucx", text, sizeof text), MUSTER_ERR_SYSTEM);
    CHECK_EQ(system("touch muster/__init__.py"), 0);
    CHECK_OK(probe("ucx", text, sizeof text));
    CHECK_TEXT(text, "UCX 1.");
}
