//! Decides whether the host's netfilter is asked about new flows, and keeps in place what asking needs.

use std::cell::RefCell;

use causeway_dataplane::Firewall;

use super::Host;
use super::pace::Pace;
use crate::config::FirewallMode;
use crate::gateway::datapath::{Datapath, OthersNat};
use crate::gateway::notices::Topic;
use crate::kernel::{self, Explainer, KernelError, Legacy, Questions, Survey};

#[derive(Default)]
pub(super) struct Consultation {
    /// The last survey; `None` if that failed.
    survey: Option<Survey>,
    pub pace: Pace,
    legacy: Legacy,
    /// What our table was last given.
    questions: Option<Questions>,
    /// Made when the firewall is first asked. `Some` also means that the workers have been given their report sockets.
    explainer: RefCell<Option<Explainer>>,
}

impl Consultation {
    fn lacks_nat(&self) -> bool {
        self.survey.as_ref().is_some_and(|survey| !survey.has_nat())
    }
}

impl Host {
    /// Call it when the ruleset may have changed. While the firewall is asked anyway, it is read at a pace.
    pub(super) fn note_ruleset(&mut self, datapath: &mut Datapath) {
        self.firewall.pace.fall_behind();
        let may_begin_to_ask = self.config.firewall == FirewallMode::Consult && self.firewall.questions.is_none();
        if may_begin_to_ask || self.firewall.lacks_nat() || self.firewall.pace.is_due() {
            self.survey_firewall(datapath);
        }
    }

    pub(super) fn survey_firewall(&mut self, datapath: &mut Datapath) {
        let started = std::time::Instant::now();
        let survey = self.kernel.survey_firewall(false);
        if self.firewall.lacks_nat() && survey.as_ref().is_ok_and(Survey::has_nat) {
            datapath.keep_from_kernels_nat();
        }
        self.firewall.survey = survey.as_ref().ok().cloned();
        // The questions' table comes first, since until it is there nothing is asked.
        self.follow_firewall(datapath);
        let kept = survey.and_then(|survey| self.kernel.keep_last_accept(&survey, self.needs_last_accept()));
        self.notices.set(Topic::LastAccept, kept.err());
        self.firewall.pace.catch_up(started.elapsed());
    }

    /// Call it a few times a second, for what is not announced.
    pub fn check_firewall(&mut self, datapath: &mut Datapath) {
        if self.firewall.pace.is_due() { self.survey_firewall(datapath) } else { self.follow_firewall(datapath) }
    }

    /// Whether anything of ours crosses iptables' `FORWARD` chain.
    fn needs_last_accept(&self) -> bool {
        self.config.firewall == FirewallMode::Consult || self.may_route_by_kernel()
    }

    fn follow_firewall(&mut self, datapath: &mut Datapath) {
        self.firewall.legacy.follow(self.needs_last_accept());
        let (survey, mirror) = (self.firewall.survey.as_ref(), self.monitor.mirror());
        if let Some(survey) = survey {
            let kube_proxy = survey.has_kube_proxy() || self.firewall.legacy.accepts_masqueraded();
            datapath.set_others_nat(OthersNat { kube_proxy, any: survey.has_nat() });
        }
        let is_consulted = self.config.firewall == FirewallMode::Consult;
        let matters = |survey: &Survey| !survey.refusing.is_empty() || survey.may_mark && mirror.heeds_marks();
        let wanted =
            (is_consulted && (survey.is_none_or(matters) || !Legacy::tables().is_empty())).then(|| Questions {
                workers: datapath.worker_count() as u8,
                unforwarded_links: mirror.unforwarded_links(),
                ipv6_only_from: mirror.ipv6_only_from(),
                accepts_masqueraded: survey.is_some_and(|it| it.accepts_masqueraded)
                    || self.firewall.legacy.accepts_masqueraded(),
            });
        if wanted.is_none() {
            datapath.set_firewall(Firewall::Open);
        }
        let outcome =
            if wanted == self.firewall.questions { Ok(()) } else { self.set_questions(wanted.as_ref(), datapath) };
        match (&outcome, &wanted) {
            (Ok(()), Some(_)) => datapath.set_firewall(Firewall::Asked),
            (Err(_), Some(_)) if self.firewall.questions.is_none() => datapath.set_firewall(Firewall::Closed),
            _ => {}
        }
        let line =
            |error| format!("{error}; new flows cannot be put to the firewall, so mend that or set `firewall: bypass`");
        self.notices.set(Topic::Firewall, outcome.err().map(line));
    }

    fn set_questions(&mut self, wanted: Option<&Questions>, datapath: &Datapath) -> Result<(), KernelError> {
        let explainer = self.firewall.explainer.get_mut();
        if let Some(questions) = wanted.filter(|_| explainer.is_none()) {
            let reports = (0..questions.workers).map(kernel::open_reports).collect::<Result<_, _>>()?;
            *explainer = Some(Explainer::open()?);
            datapath.listen(reports);
        }
        self.kernel.set_questions(wanted, self.firewall.questions.is_some())?;
        self.firewall.questions = wanted.cloned();
        Ok(())
    }

    /// Puts an imagined flow's question to the firewall, and gives its report.
    pub fn consult_firewall(&self, frame: &[u8]) -> Option<Vec<u8>> {
        self.firewall.explainer.borrow_mut().as_mut()?.consult(self.host_port().worker_end, frame)
    }
}
