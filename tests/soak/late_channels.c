/* The library's channels, whose counts of cells and bytes start late. */
#define mu_channels_create create_fresh_channels
#include "host/shm/channels.c" /* NOLINT(bugprone-suspicious-include): its state is private */
#undef mu_channels_create

#include "soak/late.h"

mu_wire *mu_channels_create(mu_views *views, mu_match *match);

mu_wire *mu_channels_create(mu_views *views, mu_match *match) {
    const mu_segment *segment = views->segment;
    mu_wire *wire = create_fresh_channels(views, match);
    uint64_t bytes = late_count / MU_CACHE_LINE * MU_CACHE_LINE;
    for (int index = 0; wire && index < segment->count; index++) {
        pair *peer = &channels_of(wire)->pairs[index];
        peer->in.channel->cells_read = peer->in.cells = late_count;
        peer->in.channel->bytes_read = peer->in.bytes = bytes;
        peer->cells_read = peer->out.cells = late_count;
        peer->bytes_read = peer->out.bytes = bytes;
    }
    return wire;
}
