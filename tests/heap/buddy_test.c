#include "host/heap/buddy.h"
#include "support/test.h"

enum { ORDER = 8, PAGES = 1 << ORDER };

static bool has_free_run(const size_t *owners, size_t length) {
    for (size_t first = 0; first < PAGES; first += length) {
        size_t page = first;
        while (page < first + length && !owners[page])
            page++;
        if (page == first + length)
            return true;
    }
    return false;
}

TEST(runs_never_overlap_and_room_is_found_whenever_there_is_some) {
    static uint8_t nodes[2 * PAGES];
    static size_t owners[PAGES]; /* each page's run, by its first page plus one */
    mu_buddy buddy = {ORDER, nodes};
    uint64_t random = 1;
    size_t first = 0;
    CHECK(!mu_buddy_take(&buddy, PAGES + 1, &first));
    for (int step = 0; step < 20000; step++) {
        size_t page = test_random(&random) % PAGES;
        size_t length = (size_t)1 << test_random(&random) % (ORDER + 1);
        CHECK_EQ(mu_buddy_length(&buddy, page) > 0, owners[page] == page + 1);
        size_t owner = owners[page];
        if (owner) {
            mu_buddy_give_back(&buddy, owner - 1);
            for (page = owner - 1; page < PAGES && owners[page] == owner; page++)
                owners[page] = 0;
        } else if (mu_buddy_take(&buddy, length / 2 + 1, &first)) {
            CHECK_EQ(mu_buddy_length(&buddy, first), length);
            for (page = first; page < first + length; page++) {
                CHECK_EQ(owners[page], 0);
                owners[page] = first + 1;
            }
        } else {
            CHECK(!has_free_run(owners, length));
        }
    }
}
