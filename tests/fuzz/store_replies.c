/* What a store answers a rank that forms a group, joins one, or takes in a joiner. The input is the
 * rank's part, and then all that the store sends before it hangs up. */
#include "fuzz.h"

#include "base/clock.h"
#include "store/meeting.h"

#include <unistd.h>

enum { FORMS, JOINS, ADMITS, PARTS, ROLL_CALL = 0x80 };

static bool is_odd(const void *info) {
    return *(const uint64_t *)info & 1;
}

static muster_status play(int part, mu_rendezvous *rendezvous, mu_wait_limit limit) {
    uint64_t info = 1, infos[2];
    mu_exchange exchange = {&info, sizeof info, (const int[]){2, 0}, 2, infos, is_odd};
    void *answer = NULL;
    if (part == FORMS)
        return mu_rendezvous_exchange(rendezvous, &exchange, limit);
    if (part == ADMITS)
        return mu_rendezvous_take_application(rendezvous, limit, true, &info, sizeof info,
                                              &(int64_t){0});
    MU_TRY(mu_rendezvous_apply(rendezvous, &info, sizeof info, limit, &answer, &(size_t){0}));
    free(answer);
    return MUSTER_OK;
}

FUZZ(input) {
    uint8_t mode = take_byte(&input);
    int part = (mode & ~ROLL_CALL) % PARTS;
    muster_options options = {.rendezvous = "tcp://127.0.0.1:1", .rank = 1, .world_size = 3};
    mu_wait_limit limit = mu_wait_limit_for(10 * MU_SECOND);
    mu_rendezvous *rendezvous = NULL;
    int ends[2];
    open_socket_pair(ends);
    REQUIRE(write(ends[1], input.data, input.length) == (ssize_t)input.length);
    shutdown(ends[1], SHUT_WR);
    REQUIRE(mu_rendezvous_create(&options, &(mu_settings){0}, false, &rendezvous, &(mu_place){0}) ==
            MUSTER_OK);
    /* Otherwise it would wait for rank 0 to host another. */
    rendezvous->is_hosted_by_a_rank = false;
    rendezvous->needs_roll_call = mode & ROLL_CALL;
    *mu_history_lock(rendezvous->turn.series) = (mu_history){0};
    mu_history_unlock();
    if (mu_socket_client_open(ends[0], &rendezvous->site.endpoint, "", limit,
                              &rendezvous->client) == MUSTER_OK) {
        muster_status status = play(part, rendezvous, limit);
        REQUIRE(status != MUSTER_PENDING && status <= MUSTER_ERR_SYSTEM);
        if (part == FORMS && status == MUSTER_OK)
            mu_rendezvous_find_missing(rendezvous);
    }
    mu_rendezvous_release(rendezvous);
    close(ends[1]);
}
