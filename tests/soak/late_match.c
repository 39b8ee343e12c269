/* The library's matching, whose tickets start late. */
#define mu_match_create create_fresh_match
#include "host/match.c" /* NOLINT(bugprone-suspicious-include): its state is private */
#undef mu_match_create

#include "soak/late.h"

mu_match *mu_match_create(mu_ledger *ledger, mu_health *health);

mu_match *mu_match_create(mu_ledger *ledger, mu_health *health) {
    mu_match *match = create_fresh_match(ledger, health);
    for (int rank = 0; match && rank < ledger->size; rank++)
        match->peers[rank].offers_sent = match->peers[rank].offers_received = late_count;
    return match;
}
