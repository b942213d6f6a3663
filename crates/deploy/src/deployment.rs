//! The steps of `tailrace deploy`.

use std::sync::Arc;

use serde_json::json;
use tailrace_aws::{Aws, Bucket, UNSUPPORTED, split_s3_uri};

use crate::image::{architectures_of, ecr_uri};
use crate::inherited::Inherited;
use crate::plan::{DeployPlan, is_tar_gz};
use crate::removal::sweep;
use crate::rollout::{Change, Rollout};
use crate::scaling::Scaled;
use crate::upload::{is_multipart, upload};
use crate::{Artifacts, Call, Container, Error, Image, Order, Watcher};

const REPOSITORY: &str = "tailrace";
const WEIGHT_ENDINGS: [&str; 5] = [".safetensors", ".bin", ".pt", ".pth", ".gguf"];

pub enum ModelData {
    Local(Artifacts),
    /// The URI of a prefix or an archive, which is used where it lies.
    InS3(String),
}

pub struct Deployed {
    /// `created`, `updated` or `unchanged`.
    pub change: &'static str,
    pub config: String,
    pub image: String,
    pub model_data: String,
    /// To the test request.
    pub answer: Option<String>,
}

/// An order that has passed its checks.
pub struct Deployment {
    pub(crate) aws: Arc<Aws>,
    pub order: Order,
    pub(crate) watcher: Watcher,
}

impl Deployment {
    /// Makes no call.
    pub fn new(aws: Aws, order: Order, watcher: Watcher) -> Result<Self, Error> {
        order.check()?.iter().for_each(|warning| (watcher.note)(&format!("warning: {warning}")));
        let deployment = Self { aws: aws.into(), order, watcher };
        deployment.bucket()?;
        deployment.note(deployment.order.price_line());
        Ok(deployment)
    }

    fn note(&self, line: impl AsRef<str>) {
        (self.watcher.note)(line.as_ref());
    }

    /// `tailrace ARGUMENTS`, for the account and the region of this deployment.
    pub fn command_line(&self, arguments: &str) -> String {
        crate::command_line(&self.aws, arguments)
    }

    fn bucket(&self) -> Result<Bucket, Error> {
        let (aws, account) = (Arc::clone(&self.aws), self.order.account()?);
        Ok(match &self.order.bucket {
            Some(name) => Bucket::new(aws, name.trim_start_matches("s3://").trim_end_matches('/'))?,
            // Anyone can guess this name, and take it first.
            None => Bucket::new(aws, &format!("sagemaker-{}-{account}", self.aws.region()))?.owned_by(account),
        })
    }

    /// The checks that take calls. They change nothing, and come before a model is compiled.
    pub async fn look_ahead(&mut self) -> Result<(), Error> {
        Inherited::read(&self.aws, &self.order).await?;
        let Order { name, variant, .. } = &self.order;
        if self.order.bucket.is_some() {
            let bucket = self.bucket()?;
            bucket.list("tailrace/-").await?;
            self.check_region(&bucket)?;
        }
        if self.order.scaling.is_some() {
            match Scaled::find(&self.aws, name, variant).await {
                Err(error) if error.is(UNSUPPORTED) => {
                    self.note("A local endpoint is not scaled");
                    self.order.scaling = None;
                }
                found => _ = found?,
            }
        }
        let (Container::Other(uri), Some(instance)) = (&self.order.container, self.order.instance()) else {
            return Ok(());
        };
        match architectures_of(&self.aws, uri).await {
            Ok(found) if !found.contains(&instance.architecture.to_string()) => Err(Error::Refused(format!(
                "{} is {}, and {uri} is {}; choose another --image or --instance-type",
                instance.name,
                instance.architecture,
                found.join(" and ")
            ))),
            Ok(_) => Ok(()),
            Err(Error::Aws(error)) if error.is(UNSUPPORTED) => Ok(()),
            Err(error) => {
                self.note(format!("warning: the image's architecture is not checked: {error}"));
                Ok(())
            }
        }
    }

    /// The names and sizes of what is at a URI in S3.
    pub async fn files_at(&self, uri: &str) -> Result<Vec<(String, u64)>, Error> {
        let (bucket, prefix) = split_s3_uri(uri).unwrap_or_default();
        let bucket = Bucket::new(Arc::clone(&self.aws), bucket)?;
        let mut objects = bucket.list(prefix).await?;
        self.check_region(&bucket)?;
        objects.retain(|object| uri.ends_with('/') || object.key == prefix);
        if objects.is_empty() {
            return Err(Error::Refused(format!("there is nothing at {uri}")));
        }
        Ok(objects.into_iter().map(|object| (object.key, object.size)).collect())
    }

    fn check_region(&self, bucket: &Bucket) -> Result<(), Error> {
        let (name, there, here) = (bucket.name(), bucket.region(), self.aws.region());
        match there == here {
            true => Ok(()),
            false => Err(Error::Refused(format!(
                "the bucket {name} is in {there}, and an endpoint in {here} cannot use it; change the bucket or --region"
            ))),
        }
    }

    /// Returns the volume's size.
    fn check_sizes<'a>(&self, files: impl Iterator<Item = (&'a str, u64)>) -> Result<Option<u64>, Error> {
        let files = Vec::from_iter(files);
        let bytes = |ending| files.iter().filter(|(name, _)| name.ends_with(ending)).map(|(_, size)| size).sum();
        // A folder may have the same weights in several formats.
        self.order.check_fit(WEIGHT_ENDINGS.map(bytes).into_iter().max().unwrap_or_default(), &[])?;
        self.order.volume_gb_for(bytes(""))
    }

    fn data_uri(&self, data: &ModelData) -> Result<String, Error> {
        let artifacts = match data {
            ModelData::InS3(uri) => return Ok(uri.clone()),
            ModelData::Local(artifacts) => artifacts,
        };
        let archive =
            if let [only] = &artifacts.files[..] { Some(&*only.name).filter(|it| is_tar_gz(it)) } else { None };
        Ok(format!("s3://{}/{}{}", self.bucket()?.name(), prefix_of(artifacts), archive.unwrap_or_default()))
    }

    /// Its URI, and the image itself if it is ours.
    async fn image(&self) -> Result<(String, Option<Image>), Error> {
        match &self.order.container {
            Container::Other(uri) => Ok((uri.clone(), None)),
            Container::Tailrace(executable, cuda) => {
                let image = Image::build(executable, self.order.is_on_gpus().then_some(*cuda), None, None).await?;
                Ok((ecr_uri(&self.aws, self.order.account()?, REPOSITORY, &image.tag()), Some(image)))
            }
        }
    }

    /// The calls that change something in a first deployment, without making any.
    pub async fn calls(&self, data: &ModelData) -> Result<Vec<Call>, Error> {
        let (mut calls, mut volume_gb) = (Vec::new(), self.order.volume_gb);
        if let ModelData::Local(artifacts) = data {
            volume_gb = self.check_sizes(artifacts.sizes())?;
            let (bucket, call) = (self.bucket()?, |operation, input| Call { service: "s3", operation, input });
            calls.extend(self.order.bucket.is_none().then(|| call("CreateBucket", json!({"Bucket": bucket.name()}))));
            calls.extend(artifacts.files.iter().map(|file| {
                let input =
                    json!({"Bucket": bucket.name(), "Key": prefix_of(artifacts) + &file.name, "Size": file.size()});
                call(if is_multipart(file) { "CreateMultipartUpload" } else { "PutObject" }, input)
            }));
        }
        let (image_uri, image) = self.image().await?;
        calls.extend(image.map(|image| image.ecr_calls(REPOSITORY)).into_iter().flatten());
        let DeployPlan { config_name, create_model, create_config } =
            DeployPlan::new(&self.order, &image_uri, &self.data_uri(data)?, volume_gb, &Inherited::default());
        let Order { name, variant, scaling, .. } = &self.order;
        let requests = [create_model, create_config, Rollout::new(name, &config_name).request("CreateEndpoint")];
        let requests = requests.into_iter().chain(scaling.iter().flat_map(|scaling| scaling.requests(name, variant)));
        Ok(calls.into_iter().chain(requests.map(|request| request.shown())).collect())
    }

    /// `verify` calls the endpoint, and returns its answer.
    pub async fn run(
        &self,
        data: &ModelData,
        verify: Option<impl AsyncFnOnce() -> Result<String, String>>,
    ) -> Result<Deployed, Error> {
        let model_data = self.data_uri(data)?;
        let (volume_gb, (image_uri, image)) = futures_util::future::try_join(self.store(data), self.image()).await?;
        match async { image.as_ref()?.push(&image_uri, Some(&self.aws), self.watcher).await.err() }.await {
            Some(Error::Aws(error)) if error.is(UNSUPPORTED) => self.note("A local endpoint needs no image"),
            Some(error) => return Err(error),
            None => {}
        }
        let plan = self.plan(&image_uri, &model_data, volume_gb).await?;
        let (change, answer) = self.put_in_service(&plan, verify).await?;
        if let Err(error) = sweep(&self.aws, &self.order.name).await {
            self.note(format!("warning: older configs and models, which cost nothing, are still there: {error}"));
        }
        let change = match change {
            Change::Creation => "created",
            Change::Update(_) => "updated",
            Change::Nothing => "unchanged",
        };
        Ok(Deployed { change, config: plan.config_name, image: image_uri, model_data, answer })
    }

    /// The endpoint is read again, since it may have changed during a long upload.
    async fn plan(&self, image_uri: &str, data_uri: &str, volume_gb: Option<u64>) -> Result<DeployPlan, Error> {
        let inherited = Inherited::read(&self.aws, &self.order).await?;
        let plain = DeployPlan::new(&self.order, image_uri, data_uri, volume_gb, &Inherited::default());
        // If the endpoint has this very config, all else in its description is a default that SageMaker spelt out.
        if plain.config_name == inherited.config_name {
            return Ok(plain);
        }
        if let names @ [_, ..] = &inherited.names()[..] {
            self.note(format!("Keeping the endpoint's {}", names.join(", ")));
        }
        Ok(DeployPlan::new(&self.order, image_uri, data_uri, volume_gb, &inherited))
    }

    /// Returns the volume's size.
    async fn store(&self, data: &ModelData) -> Result<Option<u64>, Error> {
        let artifacts = match data {
            ModelData::Local(artifacts) => artifacts,
            ModelData::InS3(uri) => {
                let files = self.files_at(uri).await?;
                if let Some((marker, _)) = files.iter().find(|(key, _)| key.ends_with('/')) {
                    self.note(format!("warning: SageMaker may refuse the folder marker `{marker}`"));
                }
                return self.check_sizes(files.iter().map(|(key, size)| (key.as_str(), *size)));
            }
        };
        let (volume_gb, bucket, prefix) = (self.check_sizes(artifacts.sizes())?, self.bucket()?, prefix_of(artifacts));
        match bucket.list(&prefix).await {
            Err(error) if error.is("NoSuchBucket") && self.order.bucket.is_none() => bucket.create().await?,
            listed => _ = listed?,
        }
        self.check_region(&bucket)?;
        upload(&bucket, &prefix, artifacts, self.watcher).await.map(|()| volume_gb)
    }
}

fn prefix_of(artifacts: &Artifacts) -> String {
    format!("tailrace/{}/", artifacts.digest)
}
