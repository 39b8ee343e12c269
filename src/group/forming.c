/* Forming a group, on a thread that lasts as long as that does. Each step blocks until it is done
 * or the group has failed. */
#include "base/clock.h"
#include "base/log.h"
#include "group/mixed.h"
#include "health/identity.h"

#include <stdio.h>

static muster_status find_neighbours(muster_group *group, mu_wait_limit limit,
                                     mu_peer_info *neighbours) {
    int ranks[MU_MOST_NEIGHBOURS];
    mu_address address;
    mu_local_endpoint endpoint;
    MU_TRY(mu_rendezvous_reach(group->rendezvous, limit, &address));
    MU_TRY(mu_local_endpoint_open(&endpoint, address, &group->traits.settings));
    mu_health_attach(group->health, &endpoint);
    mu_exchange exchange = {.info = &endpoint.info,
                            .info_size = sizeof endpoint.info,
                            .wanted = ranks,
                            .wanted_count = mu_health_neighbours(group->health, ranks),
                            .infos = neighbours,
                            .is_held_elsewhere = mu_peer_is_open_elsewhere};
    return mu_rendezvous_exchange(group->rendezvous, &exchange, limit);
}

static muster_status meet(muster_group *group) {
    mu_peer_info neighbours[MU_MOST_NEIGHBOURS];
    mu_wait_limit limit = {.deadline = group->opening->posted_ns + group->opening->timeout_ns,
                           .cancel_fd = mu_health_failure_fd(group->health)};
    MU_TRY(find_neighbours(group, limit, neighbours));
    MU_TRY(mu_health_dial(group->health, neighbours, limit.deadline));
    muster_status status = mu_health_gather_peers(group->health, limit.deadline);
    if (status == MUSTER_ERR_TIMEOUT && !mu_ledger_failure(&group->ledger))
        MU_TRY(mu_rendezvous_find_missing(group->rendezvous));
    return status;
}

/* Ranks that are still in the store have no links yet, so a failure must reach them there. One that
 * is there already is the cause of ours. */
static void fail_meeting(muster_group *group, muster_status status) {
    mu_ledger *ledger = &group->ledger;
    char text[MU_VERDICT_CAPACITY];
    if (mu_ledger_failure(ledger)) {
        mu_rendezvous_fail(group->rendezvous, mu_ledger_failure(ledger),
                           ledger->failure.verdict.text);
        return;
    }
    if (status == MUSTER_ERR_SYSTEM)
        mu_error_set("rank %d: %s", mu_ledger_own_job_rank(ledger), muster_last_error());
    snprintf(text, sizeof text, "%s", muster_last_error());
    status = status < MUSTER_ERR_MISMATCH ? MUSTER_ERR_RENDEZVOUS : status;
    status = mu_rendezvous_fail(group->rendezvous, status, text);
    mu_ledger_fail(ledger, status, "%s", muster_last_error());
}

static muster_status compare_devices(muster_group *group) {
    mu_votes has_gpu;
    MU_TRY(mu_health_vote(group->health, MU_KEY_DEVICES, group->gpu != NULL, &has_gpu));
    if (has_gpu.first_no < 0 || has_gpu.first_yes < 0)
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_MISMATCH,
                    "rank %d opened the group on the CPU and rank %d on a GPU; all ranks need the "
                    "same kind of device",
                    mu_ledger_job_rank(&group->ledger, has_gpu.first_no),
                    mu_ledger_job_rank(&group->ledger, has_gpu.first_yes));
}

/* So that "ready" speaks for all the ranks. On the CPU it doubles as the comparison of devices. */
static muster_status await_others(muster_group *group) {
    if (!group->gpu)
        return compare_devices(group);
    return mu_health_all_gather(group->health, NULL, group->ledger.size, MU_KEY_FORMED, NULL, 0,
                                NULL);
}

static muster_status set_up_backends(muster_group *group) {
    mu_ledger *ledger = &group->ledger;
    MU_TRY(mu_host_form(group->host));
    if (group->gpu) {
        MU_TRY(compare_devices(group));
        MU_TRY(mu_gpu_form(group->gpu, mu_host_segment(group->host)));
    }
    mu_health_release_failure_fd(group->health);
    ledger->set_up = true;
    MU_TRY(await_others(group));
    mu_log(MUSTER_LOG_INFO, "rank %d of %d: group %s has formed", ledger->rank, ledger->size,
           ledger->label);
    mu_ledger_lock(ledger);
    if (!mu_ledger_failure(ledger)) {
        ledger->formed = true;
        mu_ledger_finish_part(group->opening);
        mu_host_begin(group->host);
    }
    mu_ledger_unlock(ledger);
    return MUSTER_OK;
}

static void *form(void *arg) {
    muster_group *group = arg;
    muster_status status = MUSTER_OK;
    if (group->ledger.peers) {
        status = mu_mixed_form(group);
    } else if (group->meet) {
        group->meet(group, group->meet_arg);
        status = mu_ledger_failure(&group->ledger);
    } else if (!mu_health_has_met(group->health)) {
        status = meet(group);
        if (status != MUSTER_OK)
            fail_meeting(group, status);
        mu_rendezvous_leave(group->rendezvous);
    }
    mu_rendezvous_release(group->rendezvous);
    if (status == MUSTER_OK && !group->ledger.peers)
        status = set_up_backends(group);
    if (status != MUSTER_OK)
        mu_ledger_fail_here(&group->ledger, status);
    mu_ledger_release(&group->ledger);
    return NULL;
}

/* The thread holds references of its own, as a name look-up can keep it past the group's close. */
muster_status mu_group_start(muster_group **group) {
    muster_group *self = *group;
    mu_ledger_retain(&self->ledger);
    mu_rendezvous_retain(self->rendezvous);
    muster_status status = mu_thread_start(&self->former, "muster-form", form, self);
    if (status != MUSTER_OK) {
        mu_rendezvous_release(self->rendezvous);
        mu_ledger_release(&self->ledger);
        mu_group_discard(self);
        *group = NULL;
    }
    return status;
}

muster_status mu_group_start_child(const mu_traits *traits, mu_rendezvous *rendezvous,
                                   mu_roster *roster, muster_group **child) {
    MU_TRY(mu_group_create_child(traits, rendezvous, roster, child));
    return mu_group_start(child);
}
