//! What each reader of records reports back.

/// How far a record takes its answer.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Progress {
    Open,
    /// The input may end here, or bring more.
    MayEnd,
    Ended,
}
