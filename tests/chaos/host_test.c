#include "chaos/chaos.h"
#include "support/test.h"

TEST(a_random_fault_at_a_random_moment) {
    chaos_run(&(chaos_target){0}, 30);
}
