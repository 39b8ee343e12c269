/* Which way data goes into shared memory depends on the machine. The linker sends the choice here,
 * so that both ways are tested on any. */
#include "host/shm/copy.h"
#include "model/model.h"
#include "support/test.h"

void __real_mu_copy_in_large(mu_handover *handover, char *to, const char *from, size_t bytes);
void __wrap_mu_copy_in_large(mu_handover *handover, char *to, const char *from, size_t bytes);

static mu_handover forced;

void __wrap_mu_copy_in_large(mu_handover *handover, char *to, const char *from, size_t bytes) {
    *handover = forced;
    __real_mu_copy_in_large(handover, to, from, bytes);
}

static void run_with(mu_handover handover) {
    forced = handover;
    model_run(&(model_target){0}, 3, 150);
}

TEST(always_streaming) {
    run_with((mu_handover){.writes_to_trial = 1, .votes = 1});
}

TEST(never_streaming) {
    run_with((mu_handover){.writes_to_trial = 1});
}

TEST(always_on_trial) {
    run_with((mu_handover){0});
}
