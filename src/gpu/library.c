#include "gpu/library.h"

#include "base/text.h"

#include <dlfcn.h>
#include <string.h>

static muster_status bind_symbols(const mu_library *library, void *handle, const char *file,
                                  void *table) {
    for (size_t i = 0; i < library->symbol_count; i++) {
        const mu_symbol *symbol = &library->symbols[i];
        void *address = dlsym(handle, symbol->name);
        if (!address && !symbol->optional)
            return mu_error(MUSTER_ERR_DEVICE, "cannot load %s: %s has no %s; %s", library->title,
                            file, symbol->name, library->cure);
        memcpy((char *)table + symbol->offset, &address, sizeof address);
    }
    return MUSTER_OK;
}

muster_status mu_library_open(const mu_library *library, const char *const *files, void *table) {
    char storage[MU_ERROR_CAPACITY / 2];
    mu_text tried = MU_TEXT(storage);
    for (; *files; files++) {
        void *handle = dlopen(*files, RTLD_NOW | RTLD_LOCAL);
        if (handle)
            return bind_symbols(library, handle, *files, table);
        mu_text_add(&tried, "%s%s", tried.length ? "; " : "", dlerror());
    }
    return mu_error(MUSTER_ERR_DEVICE, "cannot load %s (tried %s); %s", library->title, storage,
                    library->cure);
}
