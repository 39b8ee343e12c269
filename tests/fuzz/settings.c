/* What users type. The input is an environment, a line for each variable; `rendezvous`, `device`,
 * `name` and `sizes` stand for those options. A refusal must be one line of plain text. */
#include "fuzz.h"

#include "bench/sizes.h"
#include "group/options.h"
#include "store/endpoint.h"

#include <stdio.h>
#include <unistd.h>

enum { MOST_VARIABLES = 32 };

static bool passes(muster_status status) {
    if (status == MUSTER_OK)
        return true;
    REQUIRE(status == MUSTER_ERR_INVALID && *muster_last_error());
    for (const char *at = muster_last_error(); *at; at++)
        REQUIRE((unsigned char)*at >= ' ' && *at != '\x7f');
    return false;
}

static void check_address(const char *address) {
    mu_endpoint endpoint, again;
    char spelled[MU_STORE_LABEL_CAPACITY + sizeof "tcp://"];
    if (!passes(mu_endpoint_parse(address, &endpoint)) || endpoint.kind != MU_TCP_STORE)
        return;
    snprintf(spelled, sizeof spelled, "tcp://%s", endpoint.label);
    REQUIRE(mu_endpoint_parse(spelled, &again) == MUSTER_OK);
    REQUIRE(strcmp(again.name, endpoint.name) == 0 && again.port == endpoint.port);
}

static void read_environment(void) {
    muster_options options = {
        .rendezvous = getenv("rendezvous"), .device = getenv("device"), .name = getenv("name")};
    const char *sizes = getenv("sizes");
    mu_origin origin;
    if (options.rendezvous)
        check_address(options.rendezvous);
    if (sizes)
        bench_sizes_add(&(bench_sizes){0}, sizes);
    if (!passes(mu_options_read(&options, false, &(muster_group *){NULL}, &origin)))
        return;
    REQUIRE(origin.place.rank >= 0 && origin.place.rank < origin.place.size);
    REQUIRE(origin.traits.timeout_ns > 0 && origin.traits.settings.liveness_ms > 0);
    mu_rendezvous_release(origin.rendezvous);
}

FUZZ(input) {
    char *variables[MOST_VARIABLES + 1] = {NULL};
    char **real = environ;
    for (int i = 0; i < MOST_VARIABLES && input.length > 0; i++) {
        const char *end = memchr(input.data, '\n', input.length);
        variables[i] = copy_of(take_bytes(&input, end ? (size_t)(end - input.data) : SIZE_MAX));
        take_byte(&input);
    }
    environ = variables;
    read_environment();
    environ = real;
    for (char **variable = variables; *variable; variable++)
        free(*variable);
}
