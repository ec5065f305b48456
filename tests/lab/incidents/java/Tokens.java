import java.security.PrivilegedExceptionAction;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.api.ApplicationClientProtocol;
import org.apache.hadoop.yarn.api.protocolrecords.*;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.client.ClientRMProxy;
import org.apache.hadoop.yarn.util.ConverterUtils;

/** Expired, cancelled and superseded tokens. */
class Tokens extends Scenario {
  static void useStaleTokens() throws Exception {
    UnmanagedAm finishedAm = UnmanagedAm.createRegistered("token-of-a-finished-attempt");
    finishedAm.finish(FinalApplicationStatus.SUCCEEDED);
    Thread.sleep(1000);
    finishedAm.connect();
    expectFailure("allocate", finishedAm::heartbeat);

    UnmanagedAm delayedAm = UnmanagedAm.createRegistered("starts-too-late");
    Container container = delayedAm.allocateContainers(1, 128).get(0);
    repeat(5, 1, delayedAm::heartbeat);
    delayedAm.startContainer(container, createLaunchContext("true"));
    delayedAm.finish(FinalApplicationStatus.FAILED);

    UnmanagedAm oldTokenAm = UnmanagedAm.createRegistered("ignores-its-new-token");
    oldTokenAm.heartbeatUntil(() -> oldTokenAm.keyRolled);
    repeat(10, 1, oldTokenAm::heartbeat); // an open connection is not authenticated again
    oldTokenAm.connect();
    expectFailure("allocate", oldTokenAm::heartbeat);
  }

  static void useTokenOfPreviousRm() throws Exception {
    UnmanagedAm am = UnmanagedAm.createRegistered("outlives-its-rm");
    Container container = am.allocateContainers(1, 128).get(0);
    invokeCallback("restartRm");
    am.startContainer(container, createLaunchContext("true"));
  }

  private static Token getDelegationToken() throws Exception {
    return getClient().getDelegationToken(GetDelegationTokenRequest.newInstance("alice")).getRMDelegationToken();
  }

  private static void callWithToken(Token token) throws Exception {
    UserGroupInformation user = UserGroupInformation.createRemoteUser("alice");
    user.addToken(ConverterUtils.convertFromYarn(token, ClientRMProxy.getRMDelegationTokenService(conf)));
    user.doAs((PrivilegedExceptionAction<Object>) () -> ClientRMProxy.createRMProxy(conf, ApplicationClientProtocol.class)
        .getClusterMetrics(GetClusterMetricsRequest.newInstance()));
  }

  static void useInvalidDelegationTokens() throws Exception {
    Token expiring = getDelegationToken();
    callWithToken(expiring);
    Thread.sleep(6000);
    expectFailure("an expired token", () -> callWithToken(expiring));

    Token cancelled = getDelegationToken();
    getClient().cancelDelegationToken(CancelDelegationTokenRequest.newInstance(cancelled));
    expectFailure("a cancelled token", () -> callWithToken(cancelled));
  }
}
