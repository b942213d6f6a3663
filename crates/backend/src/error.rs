/// A device is too small or has broken; or an adapter does not fit its model.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);
