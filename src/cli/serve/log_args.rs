//! What `tailrace serve` logs.

use std::io;

use clap::ValueEnum;
use tailrace_open::log::{self, Format};
use tailrace_server::RequestLog;

#[derive(clap::Args)]
#[command(next_help_heading = "Log")]
pub struct LogArgs {
    /// `warn` keeps only the requests with a status of 500 or more, and `debug` adds each answer's tokens and times
    #[arg(long, env = "TAILRACE_LOG_LEVEL", default_value = "info", ignore_case = true)]
    log_level: Level,

    /// A line for each request. Only `bodies` logs prompts and answers
    #[arg(long, env = "TAILRACE_LOG_REQUESTS", default_value = "on", ignore_case = true)]
    log_requests: Requests,

    /// With `json`, each line is an object
    #[arg(long, env = "TAILRACE_LOG_FORMAT", default_value = "text", ignore_case = true)]
    log_format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Level {
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    #[value(alias = "trace")]
    Debug,
}

#[derive(Clone, Copy, ValueEnum)]
enum Requests {
    Off,
    On,
    Bodies,
}

impl LogArgs {
    pub fn start(self) -> io::Result<RequestLog> {
        let level = match self.log_level {
            Level::Error => tracing::Level::ERROR,
            Level::Warn => tracing::Level::WARN,
            Level::Info => tracing::Level::INFO,
            Level::Debug => tracing::Level::DEBUG,
        };
        let requests = match self.log_requests {
            Requests::Off => RequestLog::Off,
            Requests::On => RequestLog::On,
            Requests::Bodies => RequestLog::Bodies,
        };
        log::start(self.log_format, level, requests == RequestLog::Bodies).map(|()| requests)
    }
}
