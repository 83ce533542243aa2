//! A RustStream service for `make interop`. Its arguments: `amqp URL`, or `sqs ENDPOINT`.

use std::time::Duration;

use ruststream::codec::{CborCodec, JsonCodec, MsgpackCodec};
use ruststream::prelude::*;
use ruststream::{OutgoingMessage, RequestReply};
use ruststream_amqp::{AmqpBroker, AmqpPublish};
use ruststream_sqs_sns::{SqsBroker, SqsPublish};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
struct Line {
    sku: String,
    quantity: u32,
}

#[derive(Clone, Serialize, Deserialize, Outgoing)]
struct Order {
    id: u64,
    lines: Vec<Line>,
    note: Option<String>,
}

#[derive(Deserialized)]
struct Frame<'a>(&'a [u8]);

#[derive(Outgoing, Serialized)]
struct Bytes(Vec<u8>);

#[derive(OutSlot)]
#[publishes(Order, Bytes)]
struct Sink;

#[derive(OutSlot)]
struct Asker;

/// An answer that only a handler that has read the order can give.
fn next(order: &Order) -> Order {
    Order {
        id: order.id + 1,
        ..order.clone()
    }
}

/// On SQS, RustStream sends a key only to a FIFO queue.
fn reply_address(headers: &HeaderMap) -> String {
    headers.reply_to().unwrap_or("rs-answers.fifo").to_owned()
}

fn kept(headers: &HeaderMap) -> HeaderMap {
    let mut kept = HeaderMap::new();
    for name in ["partition-key", "tenant", "correlation-id"] {
        if let Some(value) = headers.get_shared(name) {
            kept.insert(name, value);
        }
    }
    kept
}

macro_rules! echo {
    ($name:ident, $source:tt, $codec:expr) => {
        #[subscriber($source)]
        async fn $name(
            order: &Order,
            ctx: &mut Context<'_>,
            Out(out): Out<impl Publisher, Sink>,
        ) -> HandlerOutcome {
            let to = reply_address(ctx.headers());
            let answer = next(order);
            let publish = out.message(&answer).to(to).with_codec($codec);
            publish
                .with_headers(kept(ctx.headers()))
                .publish()
                .await
                .expect("published");
            HandlerOutcome::ack()
        }
    };
}

echo!(json, "rs-json", JsonCodec);
echo!(cbor, "rs-cbor", CborCodec);
echo!(msgpack, "rs-msgpack", MsgpackCodec);

#[subscriber("rs-binary")]
async fn binary(
    frame: &Frame<'_>,
    ctx: &mut Context<'_>,
    Out(out): Out<impl Publisher, Sink>,
) -> HandlerOutcome {
    let reversed = Bytes(frame.0.iter().rev().copied().collect());
    let publish = out.message(&reversed).to(reply_address(ctx.headers()));
    publish
        .with_headers(kept(ctx.headers()))
        .publish()
        .await
        .expect("published");
    HandlerOutcome::ack()
}

/// Passes its body on as a request, and reports the reply.
#[subscriber("rs-ask")]
async fn ask(
    frame: &Frame<'_>,
    Out(asker): Out<impl RequestReply, Asker>,
    Out(out): Out<impl Publisher, Sink>,
) -> HandlerOutcome {
    let request = OutgoingMessage::new("rs-question", frame.0);
    let reply = asker
        .request(request, Duration::from_secs(30))
        .await
        .expect("answered");
    let answer = Bytes(reply.payload().to_vec());
    out.message(&answer)
        .to("rs-out")
        .publish()
        .await
        .expect("published");
    HandlerOutcome::ack()
}

/// RustStream counts attempts in a header only on messages that it has published itself.
#[subscriber("rs-doom")]
async fn doom(order: &Order, Out(out): Out<impl Publisher, Sink>) -> HandlerOutcome {
    out.message(order)
        .to("rs-failing")
        .publish()
        .await
        .expect("published");
    HandlerOutcome::ack()
}

/// Reports each attempt, and fails it.
#[subscriber("rs-failing")]
async fn failing(order: &Order, Out(out): Out<impl Publisher, Sink>) -> HandlerOutcome {
    out.message(order)
        .to("rs-out")
        .publish()
        .await
        .expect("published");
    HandlerOutcome::retry()
}

macro_rules! mount {
    ($scope:ident, $publish:expr) => {
        $scope.include(json).out(Sink, $publish).build();
        $scope.include(binary).out(Sink, $publish).build();
        $scope.include(doom).out(Sink, $publish).build();
        $scope
            .include(failing)
            .max_attempts(nonzero!(3u32))
            .dead_letter("rs-dead")
            .out(Sink, $publish)
            .build();
    };
}

macro_rules! service {
    ($broker:expr, $publish:expr, |$scope:ident| $more:expr) => {
        RustStream::new(AppInfo::new("peer", "0"))
            .with_broker($broker, |$scope| {
                mount!($scope, $publish);
                $more;
            })
            .with_broker_codec($broker, CborCodec, |scope| {
                scope.include(cbor).out(Sink, $publish).build();
            })
            .with_broker_codec($broker, MsgpackCodec, |scope| {
                scope.include(msgpack).out(Sink, $publish).build();
            })
    };
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    match arguments.as_slice() {
        [_, kind, url] if kind == "amqp" => {
            let app = service!(AmqpBroker::new(url), AmqpPublish, |scope| {
                scope
                    .include(ask)
                    .out(Asker, AmqpPublish)
                    .out(Sink, AmqpPublish)
                    .build()
            });
            app.run().await?;
        }
        [_, kind, url] if kind == "sqs" => {
            let app = service!(
                SqsBroker::new().endpoint(url),
                SqsPublish::default(),
                |scope| ()
            );
            app.run().await?;
        }
        _ => return Err("give `amqp URL` or `sqs ENDPOINT`".into()),
    }
    Ok(())
}
