//! Misuses that must not compile.
//!
//! Stable rustdoc ignores error codes, so each is also compiled without its last line. That shows
//! that nothing else is wrong with it.

macro_rules! misuses {
    ($($name:ident $code:literal { $($valid:tt)* } { $($misuse:tt)* })*) => {$(
        #[doc = misuses!(@test "no_run", $($valid)*)]
        #[doc = misuses!(@test concat!("compile_fail,", $code), $($valid)* $($misuse)*)]
        struct $name;
    )*};
    (@test $kind:expr, $($body:tt)*) => {
        concat!(
            "```", $kind, "\n",
            "use softib_access::*;\n",
            "fn case(domain: Domain, mut pair: QueuePair, mut buffer: Buffer, mut region: Region,\n",
            "        mut window: Window, vector: AddressVector) -> Result<()> {\n",
            stringify!($($body)*), "\n",
            "Ok(()) }\n```",
        )
    };
}

misuses! {
    TouchingABufferThatIsPosted "E0382" {
        pair.receive(0, buffer)?;
    } {
        buffer[0] = 1;
    }

    KeepingASliceOfABufferThatIsPosted "E0505" {
        let bytes: &[u8] = &buffer;
        pair.send(0, buffer)?;
    } {
        let _first = bytes[0];
    }

    CopyingABuffer "E0277" {
        let _bytes: Vec<u8> = buffer.to_vec();
    } {
        let _twin: Buffer = Clone::clone(&buffer);
    }

    LendingABufferToARequest "E0277" {
        pair.send(0, &buffer[..8])?;
    } {
        pair.send(0, &mut buffer)?;
    }

    GivingPeersABuffer "E0308" {
        domain.register(&region, RemoteAccess::ALL, None)?;
    } {
        domain.register(&buffer, RemoteAccess::ALL, None)?;
    }

    BorrowingBytesThatAPeerMayWrite "E0308" {
        let _memory: &SharedMemory = &region;
    } {
        let _bytes: &[u8] = &region;
    }

    ClosingARegionBeforeItsSpanIsPosted "E0502" {
        let request = Request::send(region.span(..)?);
        region.close()?;
    } {
        pair.post(request)?;
    }

    ChangingInlineBytesBeforeTheyArePosted "E0506" {
        let mut bytes = [0; 8];
        let request = Request::send(&bytes);
        bytes[0] = 1;
    } {
        pair.post(request)?;
    }

    DroppingAVectorBeforeItsDatagramIsPosted "E0505" {
        let request = Request::send(buffer).to(&vector);
        drop(vector);
    } {
        pair.post(request)?;
    }

    ReadingAWindowsKeyBeforeItsBindIsPosted "E0502" {
        let request = Request::bind(&mut window, region.span(..)?, RemoteAccess::READ);
        let _key = window.remote();
    } {
        pair.post(request)?;
    }

    PostingFromTwoThreads "E0499" {
        let mut first = || pair.send(1, &[]);
        let mut second = || pair.send(2, &[]);
    } {
        std::thread::scope(|scope| drop((scope.spawn(first), scope.spawn(second))));
    }

    UsingAQueuePairThatIsClosed "E0382" {
        pair.close()?;
    } {
        pair.receive(0, buffer)?;
    }
}
