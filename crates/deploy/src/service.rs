//! Puts a plan in service, or undoes it.

use serde_json::json;
use tailrace_aws::{Aws, UNSUPPORTED};

use crate::call::Request;
use crate::endpoint::{Endpoint, last_log_lines, look_up};
use crate::plan::DeployPlan;
use crate::removal::{delete, sweep};
use crate::rollout::{Change, Rollout};
use crate::scaling::{Scaled, deregister};
use crate::{Deployment, Error, Order};

/// Why a deployment is undone.
enum Setback {
    Rollout(String),
    /// The endpoint has the new config.
    Afterwards(String),
}

impl Deployment {
    pub(crate) async fn put_in_service(
        &self,
        plan: &DeployPlan,
        verify: Option<impl AsyncFnOnce() -> Result<String, String>>,
    ) -> Result<(Change, Option<String>), Error> {
        let (aws, Order { name, scaling, .. }) = (&*self.aws, &self.order);
        let before = Before::look(aws, &self.order).await?;
        let mut rollout = Rollout::new(name, &plan.config_name);
        rollout.keeps_instance_count = before.has_same_variant && (scaling.is_some() || before.is_scaled_by_others());
        let attempt = async {
            for request in [&plan.create_model, &plan.create_config] {
                if let Err(reason) = create(aws, request).await? {
                    return Ok(Err(Setback::Rollout(reason)));
                }
            }
            if let Some(scaled) = before.scaled.as_ref().filter(|_| before.must_deregister) {
                deregister(aws, name, &scaled.variant).await?;
            }
            if let Err(reason) = rollout.run(aws, self.watcher).await? {
                return Ok(Err(Setback::Rollout(reason)));
            }
            let proof = self.prove_and_scale(verify).await;
            if proof.is_ok() && scaling.is_none() && !before.is_scaled_by_others() {
                self.fix_instance_count(&before, &mut rollout).await?;
            }
            Ok::<_, Error>(proof.map_err(Setback::Afterwards))
        };
        match attempt.await {
            Ok(Ok(answer)) => Ok((rollout.change, answer)),
            Ok(Err(setback)) => Err(self.give_up(setback, rollout.change, &before).await),
            Err(error) => Err(Error::Failed(format!("{error}\n{}", self.how_to_go_on()))),
        }
    }

    async fn prove_and_scale(
        &self,
        verify: Option<impl AsyncFnOnce() -> Result<String, String>>,
    ) -> Result<Option<String>, String> {
        let answer = match verify {
            Some(verify) => Some(verify().await.map_err(|error| format!("the test request failed: {error}"))?),
            None => None,
        };
        if let Some(scaling) = &self.order.scaling {
            let applied = scaling.apply(&self.aws, &self.order.name, &self.order.variant).await;
            applied.map_err(|error| format!("autoscaling was refused: {error}"))?;
        }
        Ok(answer)
    }

    /// Without autoscaling, what bills is what was ordered, however large the fleet had grown.
    async fn fix_instance_count(&self, before: &Before, rollout: &mut Rollout<'_>) -> Result<(), Error> {
        let (aws, Order { name, variant, instances, .. }) = (&*self.aws, &self.order);
        if let Some(scaled) = &before.scaled {
            deregister(aws, name, &scaled.variant).await?;
        }
        let Some(Endpoint(now)) = Endpoint::describe(aws, name).await? else { return Ok(()) };
        if now["ProductionVariants"][0]["DesiredInstanceCount"]
            .as_u64()
            .is_none_or(|count| count == u64::from(*instances))
        {
            return Ok(());
        }
        let wish = json!({"VariantName": variant, "DesiredInstanceCount": instances});
        let input = json!({"EndpointName": name, "DesiredWeightsAndCapacities": [wish]});
        Request::sagemaker("UpdateEndpointWeightsAndCapacities", input).send(aws).await?;
        rollout.change = Change::Update(Endpoint(now).time("LastModifiedTime"));
        rollout.run(aws, self.watcher).await?.map_err(Error::Failed)
    }

    pub fn how_to_go_on(&self) -> String {
        format!("The endpoint may exist, and bill: run this again to resume, or `{}`", self.delete_command())
    }

    pub fn delete_command(&self) -> String {
        self.command_line(&format!("delete {}", self.order.name))
    }

    async fn give_up(&self, setback: Setback, change: Change, before: &Before) -> Error {
        let name = &self.order.name;
        let (Setback::Rollout(reason) | Setback::Afterwards(reason)) = &setback;
        let mut report = format!("`{name}` could not be deployed: {reason}");
        let since = match (change, Endpoint::describe(&self.aws, name).await) {
            (Change::Update(since), _) => Some(since),
            (Change::Creation, Ok(Some(endpoint))) => Some(endpoint.time("CreationTime")),
            _ => None,
        };
        match async { Some(last_log_lines(&self.aws, name, since?).await) }.await {
            Some(Ok(lines)) if !lines.is_empty() => {
                report += &format!("\nThe container's last log lines:\n  {}", lines.join("\n  "));
            }
            Some(Err(error)) if error.is_denial() => report += &format!("\nThe log cannot be read: {error}"),
            Some(_) => report += "\nThe container wrote no log.",
            None => {}
        }
        let outcome = self.undo(matches!(setback, Setback::Afterwards(_)), change, before).await;
        let outcome =
            outcome.unwrap_or_else(|error| format!("Cleaning up failed too: {error}\n{}", self.how_to_go_on()));
        Error::Failed(format!("{report}\n{outcome}"))
    }

    /// Says what is left.
    async fn undo(&self, has_new_config: bool, change: Change, before: &Before) -> Result<String, Error> {
        let (aws, name) = (&*self.aws, &self.order.name);
        let nothing_bills = || Ok("No endpoint is left to bill. What was uploaded stays, for the next run.".to_owned());
        let is_running = Endpoint::describe(aws, name).await?.map(|now| now.status() != "Failed");
        match (change, is_running) {
            (Change::Creation, Some(_)) | (Change::Update(_), Some(false)) => {
                return delete(aws, name, self.watcher).await.and_then(|_| nothing_bills());
            }
            (_, None | Some(false)) => return sweep(aws, name).await.and_then(|()| nothing_bills()),
            _ => {}
        }
        if has_new_config && self.order.scaling.is_some() && (before.scaled.is_none() || before.must_deregister) {
            deregister(aws, name, &self.order.variant).await?;
        }
        if let Some(config) = before.config.as_deref().filter(|_| has_new_config) {
            let mut back = Rollout::new(name, config);
            back.keeps_instance_count = before.has_same_variant && before.scaled.is_some();
            back.run(aws, self.watcher).await?.map_err(Error::Failed)?;
        }
        if let Some(scaled) = &before.scaled {
            scaled.restore(aws, name).await?;
        }
        // After a run that was killed, an older config may be the last one that worked.
        if change != Change::Nothing || !has_new_config {
            sweep(aws, name).await?;
        }
        Ok(format!("The endpoint runs, and bills, as it did before; `{}` ends that.", self.delete_command()))
    }
}

/// One of the same name has the same content. The inner error is SageMaker's refusal.
async fn create(aws: &Aws, request: &Request) -> Result<Result<(), String>, Error> {
    match request.send(aws).await {
        Err(error) if error.is_transient => Err(error.into()),
        Err(error) if !error.says("already existing") => Ok(Err(error.to_string())),
        _ => Ok(Ok(())),
    }
}

/// What a failed update goes back to.
#[derive(Default)]
struct Before {
    config: Option<String>,
    has_same_variant: bool,
    scaled: Option<Scaled>,
    /// SageMaker neither removes a variant that is being scaled, nor changes its instance type.
    must_deregister: bool,
}

impl Before {
    async fn look(aws: &Aws, order: &Order) -> Result<Self, Error> {
        let Some(endpoint) = Endpoint::describe(aws, &order.name).await? else { return Ok(Self::default()) };
        let mut before = Self { config: Some(endpoint.config().to_owned()), ..Self::default() };
        let Some(&variant) = endpoint.variant_names().first() else { return Ok(before) };
        before.has_same_variant = variant == order.variant;
        before.scaled = match Scaled::find(aws, &order.name, variant).await {
            // Whoever does not scale needs no permission for it.
            Err(error) if error.is_denial() || error.is(UNSUPPORTED) => None,
            found => found?,
        };
        if let Some(scaled) = &before.scaled {
            let config = look_up(aws, "EndpointConfig", endpoint.config()).await?.unwrap_or_default();
            before.must_deregister =
                !before.has_same_variant || config["ProductionVariants"][0]["InstanceType"] != order.instance_type;
            if before.must_deregister && scaled.has_other_policies {
                return Err(Error::Refused(format!(
                    "`{}` has scaling policies that are not Tailrace's, which another variant or instance type would lose; delete them first",
                    order.name
                )));
            }
        }
        Ok(before)
    }

    fn is_scaled_by_others(&self) -> bool {
        !self.must_deregister && self.scaled.as_ref().is_some_and(|scaled| !scaled.is_ours_alone())
    }
}
