//! Whose turn it is, and who gives way.
//!
//! Tenants share the batch evenly, and take turns where they are even. Among one tenant's requests a lower `priority`
//! goes first, as in vLLM. Within one priority, requests share evenly too: the one with the fewest running sequences
//! goes next, and may pre-empt one that has at least two more. So neither many requests nor many answers can hold the
//! queue. A request that has been passed over too often goes before all others, so none starves.

use std::collections::HashMap;

use tailrace_core::Request;

use crate::tenant::{Class, Tenant};

/// The request that has waited longest goes next once so many later sequences have been admitted before it.
const MAX_PASSES: u32 = 16;
/// After so many pre-emptions, a sequence is pre-empted only if all others have suffered as much.
const MAX_PREEMPTIONS: u32 = 2;

/// What all sequences of one request have in common.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    pub request: u64,
    priority: i64,
    tenant: Tenant,
}

/// One sequence's claim to be run.
pub(super) struct Standing {
    ticket: Ticket,
    /// Sequences are numbered in the order in which they joined the back of the queue.
    pub arrival: u64,
    num_passes: u32,
    num_preemptions: u32,
}

/// The lowest goes first. Fields compare in their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Turn {
    Overdue,
    Ordinary { tenant: TenantShare, priority: i64, num_running: usize },
}

/// Fields compare in their order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TenantShare {
    num_running: usize,
    /// Admissions are numbered from 1.
    last_admission: u64,
}

/// The highest is pre-empted first. Fields compare in their order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Weakness {
    class: Class,
    is_unprotected: bool,
    num_running_of_tenant: usize,
    priority: i64,
    num_running: usize,
    arrival: u64,
}

/// How many sequences each request and each tenant has running.
#[derive(Clone, Default)]
pub(super) struct Shares {
    requests: HashMap<u64, usize>,
    tenants: HashMap<Tenant, TenantShare>,
    num_admissions: u64,
}

impl Ticket {
    /// No other request has this `number`.
    pub fn new(number: u64, request: &Request) -> Self {
        Self { request: number, priority: request.priority, tenant: Tenant::of(request) }
    }
}

impl Standing {
    pub fn new(ticket: Ticket, arrival: u64) -> Self {
        Self { ticket, arrival, num_passes: 0, num_preemptions: 0 }
    }

    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    pub fn class(&self) -> Class {
        self.ticket.tenant.class
    }

    pub fn priority(&self) -> i64 {
        self.ticket.priority
    }

    /// Whether `other` can count on this sequence to get rows no later than it would itself.
    pub fn is_as_urgent_as(&self, other: &Self) -> bool {
        (self.class(), self.priority()) <= (other.class(), other.priority())
    }

    pub fn is_of_same_request(&self, other: &Self) -> bool {
        self.ticket.request == other.ticket.request
    }

    pub fn is_of_same_tenant(&self, other: &Self) -> bool {
        self.ticket.tenant == other.ticket.tenant
    }

    pub fn count_preemption(&mut self) {
        self.num_preemptions += 1;
    }

    fn is_overdue(&self) -> bool {
        self.num_passes >= MAX_PASSES
    }
}

impl Shares {
    fn num_running(&self, standing: &Standing) -> usize {
        self.requests.get(&standing.ticket.request).copied().unwrap_or(0)
    }

    fn of_tenant(&self, standing: &Standing) -> TenantShare {
        self.tenants.get(&standing.ticket.tenant).copied().unwrap_or_default()
    }

    /// The turn of a waiting sequence.
    pub fn turn(&self, standing: &Standing) -> Turn {
        match self.num_running(standing) {
            0 if standing.is_overdue() => Turn::Overdue,
            num_running => {
                Turn::Ordinary { tenant: self.of_tenant(standing), priority: standing.priority(), num_running }
            }
        }
    }

    pub fn is_overdue(&self, waiting: &Standing) -> bool {
        self.turn(waiting) == Turn::Overdue
    }

    pub fn weakness(&self, standing: &Standing) -> Weakness {
        Weakness {
            class: standing.class(),
            is_unprotected: !standing.is_overdue() && standing.num_preemptions < MAX_PREEMPTIONS,
            num_running_of_tenant: self.of_tenant(standing).num_running,
            priority: standing.priority(),
            num_running: self.num_running(standing),
            arrival: standing.arrival,
        }
    }

    /// Whether a running sequence must give its room to a waiting one. Each trade within a class evens the shares out,
    /// so they cannot go back and forth.
    pub fn must_yield(&self, running: &Standing, waiting: &Standing) -> bool {
        if running.class() != waiting.class() {
            running.class() == Class::Background
        } else if running.ticket.tenant != waiting.ticket.tenant {
            self.of_tenant(running).num_running >= self.of_tenant(waiting).num_running + 2
        } else {
            running.priority() >= waiting.priority() && self.num_running(running) >= self.num_running(waiting) + 2
        }
    }

    /// All of `running` that could be made to yield to `waiting`, one after the other.
    pub fn yielding<'a, T>(&self, running: impl Iterator<Item = (&'a Standing, T)>, waiting: &Standing) -> Vec<T> {
        let mut shares = self.clone();
        let yields = |(standing, _): &(&Standing, T)| {
            let must_yield = shares.must_yield(standing, waiting);
            if must_yield {
                shares.release(standing);
            }
            must_yield
        };
        running.filter(yields).map(|(_, item)| item).collect()
    }

    /// Counts a sequence as running, and as having passed the oldest of the `waiting` requests of its class that have
    /// nothing running.
    pub fn admit<'a>(&mut self, admitted: &Standing, waiting: impl Iterator<Item = &'a mut Standing>) {
        *self.requests.entry(admitted.ticket.request).or_default() += 1;
        self.num_admissions += 1;
        let tenant = self.tenants.entry(admitted.ticket.tenant).or_default();
        tenant.num_running += 1;
        tenant.last_admission = self.num_admissions;

        let rivals = waiting.filter(|standing| standing.class() == admitted.class() && self.num_running(standing) == 0);
        let oldest = rivals.min_by_key(|standing| standing.arrival);
        if let Some(passed) = oldest.filter(|oldest| oldest.arrival < admitted.arrival) {
            passed.num_passes += 1;
        }
    }

    pub fn release(&mut self, standing: &Standing) {
        match self.num_running(standing) {
            1 => self.requests.remove(&standing.ticket.request),
            count => self.requests.insert(standing.ticket.request, count - 1),
        };
        self.tenants.entry(standing.ticket.tenant).and_modify(|tenant| tenant.num_running -= 1);
    }

    /// Call this when nothing runs or waits. Tenants that have come and gone then take no memory.
    pub fn forget_tenants(&mut self) {
        self.tenants.clear();
    }
}
