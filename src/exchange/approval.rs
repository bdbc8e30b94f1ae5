//! The step of `authorize` that asks a person, and holds the request until they have decided.
//!
//! Nothing here lets a request through. A decision becomes grants or a budget in the session's next
//! snapshot, under which the request is then authorized like any other.

use std::future::{poll_fn, ready};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use http::request::Parts;
use tokio::time::{Instant, timeout_at};

use super::admission::Admission;
use super::authorize::Readable;
use super::body::BufferedBody;
use crate::domain::{
    Approval, ApprovalBudget, ApprovalDecision, ApprovalId, ApprovalKeys, ApprovalState, Code,
    MAX_PENDING, Permission, Phase, Refusal, Segment, Standing, Time,
};
use crate::meter::ModelCall;
use crate::policy::{
    Askable, Content, Decision, Facts, Inspection, Inspector, Intent, MAX_BOUND_BODY, Push,
    Question, Reply,
};
use crate::scheduler;
use crate::session::SessionSnapshot;
use crate::store::{self, StoreError, StoredApproval};
use crate::telemetry::Outcome;

/// Less than the minute after which many clients give up, so that they get to read the refusal.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(50);
/// A client's departure shows only after its last byte, so a request is held only with its whole body.
const MAX_HELD_BODY: usize = 16 << 20;

/// The extension of a request that Postern makes of its own accord. Nobody is asked about it, and
/// it is not captured.
#[derive(Clone, Copy)]
pub struct NeverAsk;

/// What a request has done about approvals so far.
pub struct Asking {
    deadline: Instant,
    /// Once it is set, the body can no longer be inspected.
    content: Option<Content>,
    has_waited: bool,
    has_had_last_look: bool,
}

pub enum Next {
    Inspect(Inspection),
    /// The admission has a new snapshot, or can now use the grants that are bound to this request.
    Evaluate,
    /// Nobody can be asked about it.
    Refuse,
}

impl Asking {
    pub fn applies(admission: &Admission, decision: &Decision) -> bool {
        decision.action.refusal().is_some_and(|refusal| refusal.code == Code::NotAllowed)
            && !admission.snapshot.permissions.profile.ask.is_empty()
    }

    pub fn start(admission: &Admission) -> Box<Self> {
        let timeout = admission.snapshot.permissions.profile.ask_timeout.unwrap_or(DEFAULT_TIMEOUT);
        let deadline = Instant::from_std(admission.record.started) + timeout;
        Box::new(Self { deadline, content: None, has_waited: false, has_had_last_look: false })
    }

    pub fn has_read_body(&self) -> bool {
        self.content.is_some()
    }

    /// For a request that `decision` refuses.
    pub async fn for_permission(
        &mut self,
        admission: &mut Admission,
        intent: &Intent,
        request: &mut Readable<'_>,
        decision: &Decision,
    ) -> Result<Next, Refusal> {
        let (snapshot, call) = (admission.snapshot.clone(), request.call.as_deref());
        let head = request.head.filter(|head| head.extensions.get::<NeverAsk>().is_none());
        let mut http = match (intent, head, request.body.as_deref_mut()) {
            (Intent::Tunnel(_) | Intent::Postgres(_), ..) => None,
            (Intent::Request(facts), Some(head), Some(body)) => Some((facts, head, body)),
            _ => return Ok(Next::Refuse),
        };
        let askable = snapshot.permissions.askable(intent, snapshot.is_capped());
        let (refusal, once, for_session) = match (decision.action.refusal(), askable) {
            (Some(refusal), Askable::Yes { once, for_session }) => (refusal, once, for_session),
            (_, Askable::Inspect(inspection)) => return Ok(Next::Inspect(inspection)),
            _ => return Ok(Next::Refuse),
        };
        admission.record.track(intent, Outcome::Deny, false);
        let content = match (self.content.take(), &mut http) {
            (Some(content), _) => content,
            (None, Some((facts, head, body))) => content_of(facts, head, body, call).await?,
            (None, None) => Content::of_connection(),
        };
        let content = &*self.content.insert(content);
        let operation = operation_of(decision, &once);
        let question = Question::new(intent, operation, content, &once, &for_session);
        let (keys, summary) = (question.keys.clone(), question.summary.clone());
        let was_unbound = admission.record.uses.digest.replace(keys.request.clone()).is_none();
        if was_unbound && snapshot.permissions.has_bound_grants() {
            return Ok(Next::Evaluate);
        }

        let can_bind = !matches!(content, Content::Unread) && question.is_complete();
        if !can_bind && for_session.is_empty() {
            return Ok(Next::Refuse);
        }
        let once = if can_bind { once } else { Vec::new() };
        let new = ready(Ok(approval(&snapshot, question, once, for_session, None)));
        if let Some(id) = pending(admission, &keys, new, refusal).await? {
            let undecided = || still_pending(&id, &summary);
            let is_whole = match http.filter(|_| call.is_none() && !self.is_due()) {
                Some((.., body)) => {
                    body.read_up_to(MAX_HELD_BODY).await.or(Err(undecided()))?.is_some()
                }
                None => true,
            };
            self.wait(admission, intent, &keys, is_whole).await.ok_or_else(undecided)?;
        }
        Ok(Next::Evaluate)
    }

    /// For a model call that `refusal` says the budget has no room for. `Ok` says to try again.
    pub async fn for_budget(
        &mut self,
        admission: &mut Admission,
        intent: &Intent,
        may_hold: bool,
        decision: &Decision,
        refusal: &Refusal,
    ) -> Result<(), Refusal> {
        let (snapshot, proxy) = (admission.snapshot.clone(), admission.proxy.clone());
        let max_budget_usd = snapshot.permissions.profile.max_budget;
        let can_grow = |budget: &_| max_budget_usd.is_none_or(|most| *budget < most);
        let budget_usd = snapshot.budget().filter(can_grow).ok_or_else(|| refusal.clone())?;
        let question = Question::of_budget(intent, operation_of(decision, &[]), &refusal.message);
        let (keys, summary) = (question.keys.clone(), question.summary.clone());
        let session = admission.counter.session.clone();
        let new = async {
            let spent_usd = proxy.sessions.peek(&session).await?.usage.cost_usd;
            let budget = ApprovalBudget { budget_usd, spent_usd, max_budget_usd };
            Ok(approval(&snapshot, question, Vec::new(), Vec::new(), Some(budget)))
        };
        match pending(admission, &keys, new, refusal).await? {
            Some(id) => self
                .wait(admission, intent, &keys, may_hold)
                .await
                .ok_or(still_pending(&id, &summary)),
            None => Ok(()),
        }
    }

    fn is_due(&self) -> bool {
        Instant::now() >= self.deadline
    }

    /// Gives the admission its session's next snapshot. `None` if the request can wait no longer.
    async fn wait(
        &mut self,
        admission: &mut Admission,
        intent: &Intent,
        keys: &ApprovalKeys,
        may_hold: bool,
    ) -> Option<()> {
        admission.record.track(intent, Outcome::Deny, false);
        let (session, seen) = (&admission.counter.session, &admission.snapshot);
        let mut next = None;
        if may_hold && !self.is_due() {
            self.has_waited = true;
            let _held = admission.proxy.telemetry.count_held();
            let _timer = admission.record.timings.start(Phase::Approval);
            let has_left = poll_fn(|_| match scheduler::client_may_have_left() {
                true => Poll::Ready(()),
                false => Poll::Pending,
            });
            tokio::select! {
                biased;
                () = has_left => return None,
                changed = timeout_at(self.deadline, session.next_answer(seen, keys)) => {
                    next = changed.ok().flatten();
                }
            }
        }
        if next.is_none() && !std::mem::replace(&mut self.has_had_last_look, true) {
            next = admission.proxy.sessions.latest_snapshot(session).await;
        }
        let next = next.filter(|next| !Arc::ptr_eq(next, seen))?;
        // Whatever watches the client gets to look first.
        tokio::task::yield_now().await;
        if self.has_waited && scheduler::client_may_have_left() {
            return None;
        }
        admission.move_to(next);
        Some(())
    }
}

/// The approval that the request is to wait for. Without one, it has been opened or the session has
/// changed, and the admission has a newer snapshot to evaluate the request under.
async fn pending(
    admission: &mut Admission,
    keys: &ApprovalKeys,
    new: impl Future<Output = Result<StoredApproval, StoreError>>,
    refusal: &Refusal,
) -> Result<Option<ApprovalId>, Refusal> {
    let Admission { proxy, snapshot, counter, record, .. } = admission;
    let also =
        |more: &str| Refusal { message: format!("{refusal}, and {more}"), ..refusal.clone() };
    match snapshot.record.standing(keys) {
        Standing::Pending(id) => Ok(Some(record.approval.insert(id).clone())),
        Standing::Denied(id) => {
            let id = record.approval.insert(id);
            Err(also(&format!("a person has denied it (approval {id}), so do not try again")))
        }
        Standing::TooManyDenied => Err(also("this session has been denied too often to ask")),
        Standing::TooManyPending => {
            let message =
                format!("{refusal}, and {MAX_PENDING} approvals wait for a person already");
            Err(Refusal::new(Code::RateLimited, message).fix("try again once they are decided"))
        }
        Standing::Unasked => {
            let next = proxy.sessions.ask(&counter.session, snapshot, keys, new).await?;
            if Arc::ptr_eq(&next, snapshot) {
                return Err(store::unavailable());
            }
            admission.move_to(next);
            Ok(None)
        }
    }
}

/// SDKs and git show only the message, so that says what to do.
fn still_pending(id: &ApprovalId, summary: &str) -> Refusal {
    let message = format!(
        "a person has been asked to approve this, and has not decided yet. Nothing was sent. \
         Wait, then try again with the same request. It is approval {id}: {summary}"
    );
    Refusal::new(Code::ApprovalPending, message)
}

async fn content_of(
    facts: &Facts,
    head: &Parts,
    body: &mut BufferedBody,
    call: Option<&ModelCall>,
) -> Result<Content, Refusal> {
    if facts.details(Inspector::Git).is_some_and(|it| matches!(it.reply, Reply::Push(_))) {
        // The inspector has read the commands, but perhaps not the options after them.
        let mut parsed = 0;
        loop {
            let (text, is_complete) = (body.text(), body.is_complete());
            if is_complete || text.len() >= 2 * parsed {
                parsed = text.len();
                if let Some(push) = Push::read(text, is_complete)? {
                    return Ok(Content::Push(push));
                }
            }
            body.read_more(Push::BODY_LIMIT).await?;
        }
    }
    let text = match call {
        Some(call) => Some(call.json()).filter(|json| json.len() <= MAX_BOUND_BODY),
        None => body.read_up_to(MAX_BOUND_BODY).await?,
    };
    Ok(text.map_or(Content::Unread, |text| Content::of_body(head, text)))
}

/// The one that the request would go as. By an `allow` rule it goes as none, and with no secret.
fn operation_of(decision: &Decision, needed: &[Permission]) -> Option<String> {
    let granted = needed.iter().rev().find_map(|permission| match permission {
        Permission::Service(name) => Some(Some(name.clone())),
        Permission::Allow(_) => Some(None),
        _ => None,
    });
    let held = decision.operation.as_ref();
    granted.unwrap_or_else(|| held.map(|(service, it)| format!("{}.{}", service.name, it.name)))
}

fn approval(
    snapshot: &SessionSnapshot,
    Question { kind, summary, request, .. }: Question,
    once: Vec<Permission>,
    grants: Vec<Permission>,
    budget: Option<ApprovalBudget>,
) -> StoredApproval {
    let decisions = [
        (!once.is_empty()).then_some(ApprovalDecision::Once),
        (!grants.is_empty() || budget.is_some()).then_some(ApprovalDecision::Session),
        Some(ApprovalDecision::Deny),
    ];
    let session = &snapshot.record;
    let approval = Approval {
        id: Segment::random("a-"),
        session: session.id.clone(),
        pool: session.pool.clone(),
        profile: session.profile.clone(),
        labels: session.labels.clone(),
        kind,
        summary,
        request,
        budget,
        grants,
        decisions: decisions.into_iter().flatten().collect(),
        opened_at: Time::now(),
        state: ApprovalState::Pending,
        decision: None,
        decided_by: None,
        decided_at: None,
    };
    StoredApproval { approval, once, budget: None }
}
