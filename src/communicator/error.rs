use rocecc_client::verbs;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Verbs(#[from] verbs::Error),
    /// The caller's or the user's mistake.
    #[error("{0}")]
    Usage(String),
    /// The job cannot go on. Every rank that can still be reached gets the same words.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// Whether running it again unchanged would fail the same way.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::Verbs(error) => error.is_bad_input(),
            Self::Usage(_) => true,
            Self::Failed(_) => false,
        }
    }
}
